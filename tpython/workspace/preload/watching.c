/* Watch the programs that this library cannot enter, and compilers, until they have ended.
 *
 * A file that such a program's arguments name is the job's if it changes meanwhile. The note
 * `watch-PID` has a hash of the last argument, the named paths, and a stamp for each file under
 * them that had changed before. `compiled-PID` lists the sources that were read frozen. */
#include "library.h"
#include <elf.h>
#include <time.h>

#ifdef __x86_64__
enum { OUR_MACHINE = EM_X86_64 };
#else
enum { OUR_MACHINE = EM_AARCH64 };
#endif

static enum program kind_of_binary(int fd, const Elf64_Ehdr *elf) {
    if (elf->e_ident[EI_CLASS] != ELFCLASS64 || elf->e_machine != OUR_MACHINE) return FOREIGN;
    Elf64_Phdr part = {0};
    for (int at = 0; at < elf->e_phnum && part.p_type != PT_INTERP; at++)
        KERNEL(pread64, fd, &part, sizeof part, elf->e_phoff + at * sizeof part);
    if (part.p_type != PT_INTERP) return CLOSED; /* It is statically linked. */
    Elf64_Shdr table = {0};
    char names[1024];
    KERNEL(pread64, fd, &table, sizeof table, elf->e_shoff + elf->e_shstrndx * sizeof table);
    long size = KERNEL(pread64, fd, names, sizeof names, table.sh_offset);
    return size > 0 && memmem(names, size, ".go.buildinfo", 13) ? CLOSED : ORDINARY;
}

/* Static, Go and setuid programs are CLOSED. A FOREIGN one could not even load the library. */
NOINLINE enum program kind_of(const char *program, bool may_be_script) {
    struct stat about;
    union {
        Elf64_Ehdr elf;
        char line[256];
    } top = {0};
    if (KERNEL(newfstatat, AT_FDCWD, program, &about, 0) || !S_ISREG(about.st_mode))
        return ORDINARY;
    int fd = open_file(program, O_RDONLY, 0);
    KERNEL(read, fd, &top, sizeof top - 1);
    enum program kind = starts_with(top.line, ELFMAG) ? kind_of_binary(fd, &top.elf) : ORDINARY;
    KERNEL(close, fd);
    if (may_be_script && starts_with(top.line, "#!")) {
        char *interpreter = top.line + 2 + strspn(top.line + 2, " \t");
        interpreter[strcspn(interpreter, " \t\n")] = 0;
        return kind_of(interpreter, false);
    }
    bool changes_user = about.st_mode & (S_ISUID | S_ISGID) && !(about.st_mode & S_IWGRP);
    return kind == ORDINARY && changes_user ? CLOSED : kind;
}

static NOINLINE struct content load_note(const char *kind, long pid) {
    char path[PATH_SIZE];
    return load(in_notes(path, kind, DIGITS(pid)));
}

static NOINLINE int open_note(const char *kind, long pid) {
    char path[PATH_SIZE];
    return open_file(in_notes(path, kind, DIGITS(pid)), O_WRONLY | O_CREAT | O_APPEND, 0600);
}

static NOINLINE void remove_note(const char *kind, long pid) {
    char path[PATH_SIZE];
    KERNEL(unlinkat, AT_FDCWD, in_notes(path, kind, DIGITS(pid)), 0);
}

/* Stands for a path in its present form. */
static const char *stamp(char *out, const char *path) {
    struct facts now = {0};
    look(path, &now);
    return digits(out, hash(path, strlen(path)) ^ now.changed);
}

/* While a watch begins, `fd` is its note, which gets the stamps. Later on it is -1. */
struct visit {
    struct content watch;
    int fd;
    const struct entry *folder;
};

/* Deal with a named path that has changed. Returns whether it is now the job's. */
static bool visit_changed(const struct visit *visit, const char *path) {
    char buffer[NUMBER_SIZE] = {0};
    const char *now = stamp(buffer, path);
    if (visit->fd >= 0) return !write_field(visit->fd, now);
    EACH_FIELD (field, visit->watch)
        if (!strcmp(field, now)) return false;
    note(path, "changed while a static, Go or setuid program had it, so it counts as the job's.");
    own(path);
    share(path);
    return true;
}

static bool visit_if_new(const char *name, const void *context) {
    const struct visit *visit = context;
    char module[PATH_SIZE];
    if (is_new(visit->folder, name, module)) visit_changed(visit, module);
    return false;
}

/* Visit what has changed at or under a named path. */
static void visit_all(struct visit visit, const char *named) {
    visit.folder = find_folder_of(named);
    if (exists(named)) visit_if_new(name_of(named), &visit);
    for (struct entry *file = NULL; (file = next_under(named, file));) {
        if (is_stale(file)) visit_changed(&visit, file->path);
        visit.folder = file;
        if (file->was.flags & SEARCHED) any_name_in(file->path, visit_if_new, &visit);
    }
}

static NOINLINE void watch_path(int fd, const char *text, size_t size) {
    char path[PATH_SIZE], real[PATH_SIZE];
    if (!size || size >= PATH_SIZE || *text == '-') return;
    memcpy(path, text, size);
    path[size] = 0;
    if (!locate(AT_FDCWD, path, real)) return;
    bool may_be_module = find_folder_of(real) && (is_module(real) || !strchr(name_of(real), '.'));
    if (!find(real) && !may_be_module) return;
    if (write_field(fd, real)) visit_all((struct visit){.fd = fd}, real);
    else own(real); /* It cannot be watched, so it is no longer frozen. */
}

/* A path may be a whole argument, or a part as in --out=PATH and -v PATH:/inside. */
void watch(long pid, char *const *argv) {
    int fd = open_note("watch-", pid);
    char *const *last = argv;
    while (last[1]) last++;
    write_field(fd, DIGITS(hash(*last, strlen(*last))));
    for (argv++; *argv; argv++)
        for (const char *part = *argv; part && strlen(part) < PATH_SIZE;) {
            watch_path(fd, part, strlen(part));
            if (strpbrk(part, ":,")) watch_path(fd, part, strcspn(part, ":,"));
            if ((part = strpbrk(part, "=:,"))) part++;
        }
    KERNEL(close, fd);
}

/* The program has started under `new_pid`, or not at all if that is 0. */
NOINLINE void rename_watch(long pid, long new_pid) {
    char old[PATH_SIZE], new[PATH_SIZE];
    in_notes(old, "watch-", DIGITS(pid));
    if (!new_pid) KERNEL(unlinkat, AT_FDCWD, old, 0);
    else KERNEL(renameat, AT_FDCWD, old, AT_FDCWD, in_notes(new, "watch-", DIGITS(new_pid)));
}

static bool watch_takes(const char *name, const void *path) {
    if (!starts_with(name, "watch-")) return false;
    struct visit visit = {load_note("watch-", number_in(name + strlen("watch-"))), -1, NULL};
    bool is_named = false;
    EACH_FIELD (field, visit.watch) is_named |= *field == '/' && is_under(path, field);
    bool taken = is_named && visit_changed(&visit, path);
    unload(visit.watch);
    return taken;
}

/* Whether a watched program that still runs has changed this path. It is then the job's. */
bool watched_program_wrote(const char *path) {
    return any_name_in(job.values[NOTES], watch_takes, path);
}

static void stop_watching(long pid) {
    struct visit visit = {load_note("watch-", pid), -1, NULL};
    if (!visit.watch.start) return;
    EACH_FIELD (field, visit.watch)
        if (*field == '/') visit_all(visit, field);
    unload(visit.watch);
    remove_note("watch-", pid);
}

/* A program that hands us its last argument, as `pixi run python a.py` does, is no writer. */
void stop_watching_launcher(long pid) {
    enum { LONGEST_COMMAND = 1 << 16 };
    struct content watch = load_note("watch-", pid);
    char *command = watch.start ? allocate(LONGEST_COMMAND) : NULL;
    if (command) {
        int fd = open_file("/proc/self/cmdline", O_RDONLY, 0);
        long size = KERNEL(read, fd, command, LONGEST_COMMAND - 1);
        const char *gap = size > 1 ? memrchr(command, 0, size - 1) : NULL;
        bool same = gap && !strcmp(watch.start, DIGITS(hash(gap + 1, strlen(gap + 1))));
        if (same && kind_of("/proc/self/exe", false) == ORDINARY) stop_watching(pid);
        KERNEL(close, fd);
        KERNEL(munmap, command, LONGEST_COMMAND);
    }
    unload(watch);
}

/* ---- Builds ----
 *
 * What the job builds from a frozen source is newer than the user's edit, so the user's `make`
 * would find nothing to do. The source is therefore touched as each process above the compiler
 * ends. To the job, in turn, that source looks newer than what the user has built from the edit. */

void record_compiled(const char *path) {
    int fd = open_note("compiled-", KERNEL(getpid, 0));
    write_field(fd, path);
    KERNEL(close, fd);
}

/* When the job first found that this source has changed. 0 if that cannot be told. */
NOINLINE int64_t first_seen(const struct entry *source) {
    char path[PATH_SIZE];
    struct facts first;
    in_notes(path, "seen-", DIGITS(source - frozen.first));
    KERNEL(mknodat, AT_FDCWD, path, S_IFREG | 0600, 0);
    return look(path, &first) ? first.modified : 0;
}

static void after_end(long pid) {
    stop_watching(pid);
    struct content sources = load_note("compiled-", pid);
    if (!sources.start) return;
    remove_note("compiled-", pid);
    KERNEL(nanosleep, &(struct timespec){.tv_nsec = 20000000}, NULL); /* File times go in ticks. */
    EACH_FIELD (path, sources) {
        if (memmem(sources.start, path - sources.start, path, strlen(path) + 1)) continue;
        KERNEL(utimensat, AT_FDCWD, path, NULL, 0);
        record_compiled(path);
    }
    unload(sources);
}

/* A wait has reported this child, which may only have stopped. */
void after_child(long pid) {
    if (job.is_frozen && pid > 0 && pid < PID_STAND_IN && KERNEL(kill, pid, 0) == -ESRCH)
        after_end(pid);
}

static bool after_owner_of(const char *name, const void *all_have_ended) {
    if (!starts_with(name, "watch-") && !starts_with(name, "compiled-")) return false;
    long pid = number_in(strchr(name, '-') + 1);
    if (*(const bool *)all_have_ended && pid != KERNEL(getpid, 0)) after_end(pid);
    else after_child(pid);
    return false;
}

/* For when it is not known which process has ended. */
void after_children(bool all_have_ended) {
    if (job.is_frozen) any_name_in(job.values[NOTES], after_owner_of, &all_have_ended);
}
