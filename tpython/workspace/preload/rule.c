/* The rule: which file a call gets. In doubt it is the project's, as it is without tpython. */
#include "library.h"
#include <time.h>

/* Stands in the journal once the job has built a library. */
#define OWN_LIBRARY "a library"
enum { MOST_LINKS_IN_A_ROW = 8 };

bool is_module(const char *path) { return ends_with(path, ".py") || ends_with(path, ".so"); }

/* Whether the project's file is not what was frozen. */
static bool differs(struct entry *file) {
    struct facts now;
    if (!look(file->path, &now)) return true;
    if (file->was.flags & FOLDER) return !S_ISDIR(now.mode);
    if (!S_ISREG(now.mode) || now.size != file->was.size) return true;
    bool same_times = now.changed == file->was.changed && now.modified == file->was.modified;
    if (same_times && (file->was.flags & TRUSTED || !exists(file->copy))) return false;
    int64_t compared = file->compared;
    if (compared && (compared == now.changed || compared == -now.changed)) return compared < 0;
    bool same = same_content(file->path, file->copy);
    /* A second change within the disk's tick would get the same time. */
    if (now.changed / 1000000000 + 2 < time(NULL))
        file->compared = same ? now.changed : -now.changed;
    return !same;
}

/* Whether it has changed, and the journal does not say that the job did it. */
bool is_stale(struct entry *file) {
    return !file->is_owned && !(file->was.flags & LEFT_OUT) && differs(file) && !owns(file->path);
}

/* Whether the job gets the snapshot's form of it. */
bool is_frozen(struct entry *file) {
    if (!is_stale(file) || watched_program_wrote(file->path)) return false;
    if (was_born_here(file->path)) share(file->path);
    else if (!another_job_wrote(file)) return true;
    else note(file->path, "was written by another job, so this job gets today's form.");
    own(file->path);
    return false;
}

/* Whether this module or package has appeared unrecorded. If so, `module` gets its file's path. */
bool is_new(const struct entry *folder, const char *name, char *module) {
    if (!folder || !(folder->was.flags & SEARCHED)) return false;
    if (!is_module(name) && strchr(name, '.')) return false;
    if (find(JOIN(module, folder->path[1] ? folder->path : "", "/", name))) return false;
    if (!is_module(name) && !exists(JOIN(module, module, "/__init__.py"))) return false;
    return !owns(module);
}

/* Whether the job must not list it: someone else's new module, or an edit that was set aside. */
NOINLINE bool is_hidden(const struct entry *folder, const char *name) {
    char path[PATH_SIZE];
    const char *mark = strstr(name, JOIN(path, ".tpython-", job.name));
    if (mark && (!mark[strlen(path)] || mark[strlen(path)] == '.')) return !job_is_over();
    return is_new(folder, name, path) && !was_born_here(path) && !watched_program_wrote(path);
}

static bool has_copy(const struct entry *file) {
    struct facts copy;
    return look(file->copy, &copy) && copy.size == file->was.size;
}

static const char *copy_of(const struct entry *file) {
    if (file->was.flags & FOLDER) make_folders(file->copy);
    else if (!has_copy(file)) give_up(file->path);
    return file->copy;
}

static bool is_link(int at, const char *path) {
    struct stat now;
    return !KERNEL(newfstatat, at, path, &now, AT_SYMLINK_NOFOLLOW) && S_ISLNK(now.st_mode);
}

/* Python trusts bytecode by the second, so a changed module must neither read nor write it. */
static NOINLINE bool is_bytecode_of_frozen(int at, const char *path) {
    char source[PATH_SIZE], real[PATH_SIZE];
    char *name = (char *)name_of(JOIN(source, path)), *ending = strchr(name, '.');
    if (!ending || !strstr(ending, ".pyc")) return false;
    strcpy(ending, ".py");
    if (!may_be_frozen(name, strlen(name))) return false;
    size_t cache = strlen("__pycache__/");
    bool beside = (size_t)(name - source) >= cache && starts_with(name - cache, "__pycache__/");
    if (beside) memmove(name - cache, name, strlen(name) + 1);
    /* Under PYTHONPYCACHEPREFIX, the source's path is some end of this one. */
    for (const char *end = source; end; end = beside ? NULL : strchr(end + 1, '/'))
        if (locate(at, end, real) && find(real)) return is_frozen(find(real));
    return false;
}

/* A checkout may remove the job's working folder. The process would be left in a dead one, where
 * nothing can be read or saved, even once the name is back. Returns whether it was moved. */
NOINLINE bool return_to_working_folder(void) {
    char real[PATH_SIZE];
    if (!job.is_frozen || job.is_git || KERNEL(getcwd, real, sizeof real) != -ENOENT) return false;
    if (!locate(AT_FDCWD, "", real) || !find(real) || owns(real)) return false;
    make_folders(real);
    return !KERNEL(chdir, real);
}

/* ---- Reading ---- */

/* Follow a symbolic link that is not frozen itself, such as one that the job has made. */
static NOINLINE struct entry *frozen_behind_link(int at, const char *path) {
    char real[PATH_SIZE], target[PATH_SIZE];
    if (!is_link(at, path) || !locate(at, path, real)) return NULL;
    for (int links = 0; links < MOST_LINKS_IN_A_ROW; links++) {
        long size = KERNEL(readlinkat, AT_FDCWD, real, target, sizeof target - 1);
        if (size <= 0) break;
        target[size] = 0;
        real[*target == '/' ? 0 : name_of(real) - real] = 0;
        if (!*JOIN(real, real, target) || !locate(AT_FDCWD, JOIN(target, real), real)) break;
        struct entry *file = find(real);
        if (file && is_frozen(file)) return file;
    }
    return NULL;
}

static NOINLINE const char *answer(int at, const char *path, enum reading how) {
    char real[PATH_SIZE];
    if (*path != '/') return_to_working_folder();
    struct entry *file = *path == '/' ? find(path) : NULL;
    if (!file && !locate(at, path, real)) return path;
    if (!file) file = find(real);
    if (how != LOOKS_AT_LINK && (!file || (is_link(at, path) && owns(file->path)))) {
        struct entry *behind = frozen_behind_link(at, path);
        if (behind) file = behind;
    }
    if (!file) {
        bool makes_package = !strcmp(name_of(real), "__init__.py") && exists(real);
        return makes_package && is_hidden(find_folder_of(real), "__init__.py") ? NOWHERE : path;
    }
    if (how == LOOKS_AT_LINK && is_link(at, path)) return path;
    if (file->was.flags & (FOLDER | LEFT_OUT)) return is_frozen(file) ? copy_of(file) : path;
    if (ends_with(path, "/") || ends_with(path, "/.")) return path; /* A file is no folder. */
    const char *copy = how == LOADS && *file->mirror ? file->mirror : file->copy;
    if (is_frozen(file)) {
        copy_of(file);
        if (how == READS && file->was.flags & SOURCE) record_compiled(file->path);
        if (how >= READS && !file->is_noted) {
            file->is_noted = true;
            note(file->path, "has changed, so the job gets its frozen form. To keep a file live, "
                             "name it under [workspace] link.");
        }
        return copy;
    }
    /* A library stays mapped and a shell reads as it goes, so a later edit would reach them. */
    bool lasts = how == LOADS ? *file->mirror && !owns(OWN_LIBRARY) : how == READS && job.is_shell;
    return lasts && !file->is_owned && !owns(file->path) && has_copy(file) ? copy : path;
}

/* A config under any name may be a link to a frozen one. Data is not worth a call to find out. */
static bool is_config(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && is_among(dot, ".yaml .yml .toml .gin .ini .cfg");
}

/* The path that a call which changes nothing must use. git sees today's files, as .git is. */
const char *for_reading(int at, const char *path, enum reading how) {
    if (!job.is_frozen || job.is_git || !path || !*path) return path;
    const char *name = name_of(path);
    if (may_be_frozen(name, strlen(name))) return answer(at, path, how);
    if (is_config(name) && is_link(at, path)) return answer(at, path, how);
    bool is_bytecode = how == READS && ends_with(name, ".pyc");
    return is_bytecode && is_bytecode_of_frozen(at, path) ? NOWHERE : path;
}

/* ---- Writing ---- */

/* A free name beside `path`, such as net.tpython-17.py. */
static NOINLINE char *name_beside(char *out, const char *path) {
    const char *dot = strrchr(name_of(path), '.');
    size_t stem = dot ? (size_t)(dot - path) : strlen(path);
    for (int number = 1;; number++) {
        JOIN(out, path)[stem < PATH_SIZE ? stem : 0] = 0;
        if (number > 1) JOIN(out, out, ".", DIGITS(number));
        if (!exists(JOIN(out, out, ".tpython-", job.name, dot ? dot : ""))) return out;
    }
}

static NOINLINE void note_kept(const char *path, const char *kept) {
    char message[PATH_SIZE];
    JOIN(message, "had changes that the job never saw. They are kept in ", name_of(kept), ".");
    note(path, message);
}

/* Keep an edit that the job never saw, and put the form that it saw in its place. */
static NOINLINE bool restore(struct entry *file) {
    char kept[PATH_SIZE];
    if (exists(file->path)) {
        if (!copy_file(file->path, name_beside(kept, file->path), O_EXCL)) {
            note(file->path, "has changes that cannot be kept, so the job may not replace it.");
            return false;
        }
        note_kept(file->path, kept);
    }
    if (!job.is_git) copy_file(copy_of(file), file->path, O_TRUNC);
    return true;
}

/* Make a file the job's own, before the job changes it. False if an edit would be lost. */
static NOINLINE bool take_over(struct entry *file, enum writing how) {
    bool only_its_link = (how == REPLACES || how == REMOVES) && is_link(AT_FDCWD, file->path);
    bool harmless = only_its_link || (how == APPENDS && exists(file->path));
    if (!harmless && is_frozen(file)) {
        char path[PATH_SIZE]; /* Several ranks may get here at once. */
        struct lock lock = lock_file(JOIN(path, job.values[WORKSPACE], "/lock"), O_CREAT);
        bool safe = !is_frozen(file) || restore(file);
        if (safe) own(file->path);
        unlock_file(lock);
        if (!safe) return false;
    }
    if (!file->is_owned) own(file->path);
    file->is_owned = true;
    if (*file->mirror) own(OWN_LIBRARY);
    share(file->path);
    return true;
}

/* A write may reach frozen files through a symbolic or a hard link. */
static NOINLINE bool take_over_linked(int at, const char *path, enum writing how) {
    char real[PATH_SIZE];
    struct stat target, other;
    int fd = KERNEL(openat, at, path, O_PATH | O_CLOEXEC);
    bool found = fd >= 0 && !KERNEL(fstat, fd, &target) && locate(fd, "", real);
    KERNEL(close, fd);
    struct entry *gone = !found && job.is_frozen ? frozen_behind_link(at, path) : NULL;
    if (gone && !(gone->was.flags & FOLDER)) return take_over(gone, how);
    if (!found || !S_ISREG(target.st_mode) || job_is_over()) return true;
    share(real);
    for (struct entry *file = frozen.first; job.is_frozen && file < frozen.end; file++) {
        bool may_be_it = file->was.inode == target.st_ino || !strcmp(file->path, real);
        if (may_be_it && !KERNEL(newfstatat, AT_FDCWD, file->path, &other, 0) &&
            other.st_ino == target.st_ino && other.st_dev == target.st_dev && !take_over(file, how))
            return false;
    }
    return true;
}

/* Whether the folder that the path names for its file may be a frozen one that has gone. */
static NOINLINE bool may_lack_its_folder(int at, const char *path) {
    char folder[PATH_SIZE];
    char *slash = strrchr(JOIN(folder, path), '/');
    if (!slash) return false;
    *slash = 0;
    const char *name = name_of(folder);
    return may_be_frozen(name, strlen(name)) && KERNEL(faccessat, at, folder, F_OK);
}

static NOINLINE const char *prepare(int at, const char *path, enum writing how, bool is_there) {
    char real[PATH_SIZE];
    if (!locate(at, path, real) || job_is_over()) return path;
    struct entry *file = job.is_frozen ? find(real) : NULL;
    struct entry *folder = job.is_frozen ? find_folder_of(real) : NULL;
    if (folder && !is_there && !ends_with(real, "/__pycache__") && is_frozen(folder))
        make_folders(folder->path);
    if (file && file->was.flags & FOLDER) {
        if (is_frozen(file)) make_folders(file->path);
        return is_there ? path : file->path;
    }
    if (file && !(file->was.flags & LEFT_OUT)) {
        if (ends_with(path, "/") || (how == NEEDS && !is_frozen(file))) return path;
        /* `at` may be the stand-in of a folder that had gone. */
        return !take_over(file, how) ? NOWHERE : is_there ? path : file->path;
    }
    if (how == NEEDS) return path;
    share(real);
    if (job.is_frozen && !file && how != REMOVES && is_module(real)) {
        char *slash = strrchr(real, '/');
        *slash = 0; /* It may turn a new folder into a package. */
        if (!folder) folder = find_folder_of(real);
        *slash = '/';
        if (folder && folder->was.flags & SEARCHED) own(real);
        if (folder && ends_with(real, ".so")) own(OWN_LIBRARY);
    }
    return path;
}

/* The path that a call which changes a file must use. The change is recorded before it is made. */
const char *for_writing(int at, const char *path, enum writing how) {
    if (!job.library || !path || !*path) return path;
    const char *name = name_of(path);
    if (job.is_frozen && !job.is_git && strstr(name, ".pyc") && how != REMOVES &&
        is_bytecode_of_frozen(at, path))
        return NOWHERE;
    struct stat now;
    bool is_there = !KERNEL(newfstatat, at, path, &now, AT_SYMLINK_NOFOLLOW);
    if (!is_there && *path != '/' && return_to_working_folder()) return for_writing(at, path, how);
    if (is_there && (how == CREATES || how == NEEDS)) return path;
    bool is_linked =
        is_there && (S_ISLNK(now.st_mode) || (S_ISREG(now.st_mode) && now.st_nlink > 1));
    if (is_linked && (how == APPENDS || how == REWRITES) && !take_over_linked(at, path, how))
        return NOWHERE;
    bool matters = job.is_frozen && (may_be_frozen(name, strlen(name)) || is_module(name) ||
                                     (!is_there && may_lack_its_folder(at, path)));
    /* A file that is not there was marked when a job removed it. */
    return matters || (is_there && may_be_shared(name)) ? prepare(at, path, how, is_there) : path;
}

struct move {
    const struct entry *top, *folder;
    const char *aside;
};

static bool leave_if_hidden(const char *name, const void *context) {
    const struct move *move = context;
    char old[PATH_SIZE], new[PATH_SIZE];
    if (!is_hidden(move->folder, name)) return false;
    make_folders(JOIN(new, move->aside, move->folder->path + strlen(move->top->path)));
    JOIN(old, move->folder->path, "/", name);
    KERNEL(renameat, AT_FDCWD, old, AT_FDCWD, JOIN(new, new, "/", name));
    note_kept(move->top->path, move->aside);
    return false;
}

/* A folder that the job moves goes as the job has seen it. Edits and new modules stay behind,
 * under a name beside the folder's. False if one would be lost. */
NOINLINE bool before_moving(int at, const char *path) {
    char real[PATH_SIZE], aside[PATH_SIZE];
    const char *name = name_of(path);
    if (!job.is_frozen || job.is_git || !may_be_frozen(name, strlen(name))) return true;
    struct entry *top = locate(at, path, real) ? find(real) : NULL;
    if (!top || !(top->was.flags & FOLDER) || is_link(at, path)) return true;
    for (struct entry *file = top; (file = next_under(real, file));) {
        if (!is_frozen(file)) continue;
        if (file->was.flags & FOLDER) make_folders(file->path);
        else if (!take_over(file, REMOVES)) return false;
    }
    struct move move = {top, NULL, name_beside(aside, real)};
    for (struct entry *folder = NULL; (move.folder = folder = next_under(real, folder));)
        if (folder->was.flags & FOLDER) any_name_in(folder->path, leave_if_hidden, &move);
    return true;
}

/* After a call that may have moved, removed or linked a whole folder. */
NOINLINE void after_moving(int at, const char *path) {
    char real[PATH_SIZE];
    struct facts now;
    const char *name = name_of(path);
    if (!job.is_frozen || (strchr(name, '.') && !may_be_frozen(name, strlen(name)))) return;
    if (!locate(at, path, real)) return;
    if (find(real) || (find_folder_of(real) && look(real, &now) && S_ISDIR(now.mode))) own(real);
}

static bool is_shown(const char *name, const void *folder) { return !is_hidden(folder, name); }

/* The job removes a folder that looks empty to it. What it could not see there is kept. */
NOINLINE bool set_aside_if_all_hidden(int at, const char *path) {
    char real[PATH_SIZE], kept[PATH_SIZE];
    if (!job.is_frozen || job.is_git || !locate(at, path, real) || !find(real)) return false;
    if (any_name_in(real, is_shown, find(real))) return false;
    if (KERNEL(renameat, AT_FDCWD, real, AT_FDCWD, name_beside(kept, real))) return false;
    note_kept(real, kept);
    return true;
}
