/* Stand in for libc's calls on files and folders. Each asks rule.c which path to use.
 *
 * Most go straight to the kernel: no one set of these names is in every libc, and an allocator
 * may call them while it starts, when dlsym would wait for it for ever. */
#include "library.h"
#include <dirent.h>
#include <limits.h>

#define HERE AT_FDCWD
enum { RENAME_WITHOUT_REPLACING = 1 };

/* The kernel's result as libc gives it. */
static long with_errno(long result) {
    if (result >= 0 || result < -4095) return result;
    errno = -result;
    return -1;
}

/* ---- Opening ---- */

static const char *for_opening(int at, const char *path, int flags) {
    bool writes = flags & (O_ACCMODE | O_TRUNC) && !(flags & O_PATH);
    if (writes && flags & O_DIRECTORY) return path; /* O_TMPFILE */
    if (flags & O_CREAT && flags & O_EXCL) return for_writing(at, path, CREATES);
    if (writes) return for_writing(at, path, flags & O_APPEND ? APPENDS : REWRITES);
    return for_reading(at, path,
                       flags & O_NOFOLLOW ? LOOKS_AT_LINK
                       : flags & O_PATH   ? LOOKS
                                          : READS);
}

static long after_opening(long fd, int flags) {
    if (job.is_frozen && fd >= 0 && flags & O_EXCL) record_birth(fd);
    return fd;
}

/* libc's own is used once it is known, since a thread can be cancelled in it. */
WRAP(int, openat, (int at, const char *path, int flags, int mode)) {
    path = for_opening(at, path, flags);
    if (!job.library) return with_errno(KERNEL(openat, at, path, flags, mode));
    return after_opening(ORIGINAL(openat)(at, path, flags, mode), flags);
}

static const char *for_stream(const char *path, const char *mode) {
    int flags = *mode == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR;
    if (*mode == 'a') flags |= O_APPEND;
    if (*mode != 'r' && strchr(mode, 'x')) flags |= O_CREAT | O_EXCL;
    return for_opening(HERE, path, flags);
}

/* ---- Looking ---- */

static enum reading looking(int flags) {
    return flags & AT_SYMLINK_NOFOLLOW ? LOOKS_AT_LINK : LOOKS;
}

/* See "Builds" in watching.c. */
static NOINLINE void date_source(int at, const char *path, struct stat *out) {
    char real[PATH_SIZE];
    struct entry *file = locate(at, path, real) ? find(real) : NULL;
    int64_t time = file && file->was.flags & SOURCE ? first_seen(file) : 0;
    if (time) out->st_mtim = (struct timespec){time / 1000000000, time % 1000000000};
}

static int status(int at, const char *path, struct stat *out, int flags) {
    const char *used = for_reading(at, path, looking(flags));
    long result = KERNEL(newfstatat, at, used, out, flags);
    if (!result && used != path) date_source(at, path, out);
    return with_errno(result);
}

/* Each of these also has a name that ends in 64. The __xstat family is glibc's before 2.33. */
#define WITH_SUFFIX(n) \
    DEFINE(int, open##n, (const char *path, int flags, int mode)) { \
        return our_openat(HERE, path, flags, mode); \
    } \
    DEFINE(int, __open##n##_2, (const char *path, int flags)) { \
        return our_openat(HERE, path, flags, 0); \
    } \
    DEFINE(int, __openat##n##_2, (int at, const char *path, int flags)) { \
        return our_openat(at, path, flags, 0); \
    } \
    DEFINE(int, creat##n, (const char *path, int mode)) { \
        return our_openat(HERE, path, O_WRONLY | O_CREAT | O_TRUNC, mode); \
    } \
    WRAP(void *, fopen##n, (const char *path, const char *mode)) { \
        return ORIGINAL(fopen##n)(for_stream(path, mode), mode); \
    } \
    WRAP(void *, freopen##n, (const char *path, const char *mode, void *stream)) { \
        return ORIGINAL(freopen##n)(for_stream(path, mode), mode, stream); \
    } \
    DEFINE(int, truncate##n, (const char *path, long size)) { \
        return with_errno(KERNEL(truncate, for_writing(HERE, path, REWRITES), size)); \
    } \
    DEFINE(int, stat##n, (const char *path, void *out)) { return status(HERE, path, out, 0); } \
    DEFINE(int, lstat##n, (const char *path, void *out)) { \
        return status(HERE, path, out, AT_SYMLINK_NOFOLLOW); \
    } \
    DEFINE(int, fstatat##n, (int at, const char *path, void *out, int flags)) { \
        return status(at, path, out, flags); \
    } \
    DEFINE(int, __xstat##n, (UNUSED int version, const char *path, void *out)) { \
        return status(HERE, path, out, 0); \
    } \
    DEFINE(int, __lxstat##n, (UNUSED int version, const char *path, void *out)) { \
        return status(HERE, path, out, AT_SYMLINK_NOFOLLOW); \
    } \
    DEFINE(int, __fxstatat##n, (UNUSED int version, int at, const char *path, void *out, int f)) { \
        return status(at, path, out, f); \
    }
WITH_SUFFIX()
WITH_SUFFIX(64)

DEFINE(int, openat64, (int at, const char *path, int flags, int mode)) {
    return our_openat(at, path, flags, mode);
}

WRAP(int, posix_spawn_file_actions_addopen,
     (void *to, int fd, const char *path, int flags, int mode)) {
    path = for_opening(HERE, path, flags);
    return ORIGINAL(posix_spawn_file_actions_addopen)(to, fd, path, flags, mode);
}

/* glibc emulates these two where the kernel cannot. */
WRAP(int, statx, (int at, const char *path, int flags, unsigned mask, void *out)) {
    return ORIGINAL(statx)(at, for_reading(at, path, looking(flags)), flags, mask, out);
}

WRAP(int, faccessat, (int at, const char *path, int mode, int flags)) {
    return ORIGINAL(faccessat)(at, for_reading(at, path, looking(flags)), mode, flags);
}

DEFINE(int, access, (const char *path, int mode)) {
    return with_errno(KERNEL(faccessat, HERE, for_reading(HERE, path, LOOKS), mode));
}

DEFINE(long, readlink, (const char *path, char *out, size_t size)) {
    return with_errno(KERNEL(readlinkat, HERE, for_reading(HERE, path, LOOKS_AT_LINK), out, size));
}

#define LOOKS_AT_FIRST_ARGUMENT(name, how) \
    WRAP(long, name, (const char *path, long b, long c, long d)) { \
        return ORIGINAL(name)(for_reading(HERE, path, how), b, c, d); \
    }
LOOKS_AT_FIRST_ARGUMENT(eaccess, LOOKS)
LOOKS_AT_FIRST_ARGUMENT(euidaccess, LOOKS)
LOOKS_AT_FIRST_ARGUMENT(getxattr, LOOKS)
LOOKS_AT_FIRST_ARGUMENT(listxattr, LOOKS)
LOOKS_AT_FIRST_ARGUMENT(lgetxattr, LOOKS_AT_LINK)
LOOKS_AT_FIRST_ARGUMENT(llistxattr, LOOKS_AT_LINK)

/* A frozen file that has gone keeps its path. dlsym may give a version that refuses NULL. */
WRAP(char *, realpath, (const char *path, char *out)) {
    char buffer[PATH_MAX], *real = out ? out : buffer;
    if (!ORIGINAL(realpath)(path, real)) {
        bool has_gone = errno == ENOENT && for_reading(HERE, path, LOOKS) != path;
        if (!has_gone || !locate(HERE, path, real) || !find(real)) return NULL;
    }
    return out ? out : strdup(real);
}

WRAP(char *, getcwd, (char *out, size_t size)) {
    return_to_working_folder();
    return ORIGINAL(getcwd)(out, size);
}

DEFINE(char *, __realpath_chk, (const char *path, char *out, UNUSED size_t size)) {
    return our_realpath(path, out);
}

/* glibc takes RUNPATH and $ORIGIN from the return address, and torch finds cuDNN that way. So
 * dlopen leaves by a jump, which no compiler can turn into a call. */
HIDES(dlopen);
struct jump {
    const char *path;
    void *function;
};

__attribute__((used)) struct jump aim_dlopen(const char *path) {
    if (path && strchr(path, '/')) path = for_reading(HERE, path, LOADS);
    return (struct jump){path, find_original(&original_dlopen)};
}

__asm__(".pushsection .text\n.globl dlopen\n.type dlopen, %function\n.p2align 4\ndlopen:\n"
#ifdef __x86_64__
        ".byte 0xf3, 0x0f, 0x1e, 0xfa\n" /* endbr64, which old assemblers do not know. */
        "push %rsi\ncall aim_dlopen\npop %rsi\nmov %rax, %rdi\njmp *%rdx\n"
#else
        "hint 34\nstp x1, x30, [sp, -16]!\nbl aim_dlopen\nmov x16, x1\nldp x1, x30, [sp], 16\n"
        "br x16\n"
#endif
        ".size dlopen, . - dlopen\n.popsection");

/* ---- Changing ---- */

DEFINE(int, chdir, (const char *path)) {
    return with_errno(KERNEL(chdir, for_writing(HERE, path, NEEDS)));
}

WRAP(int, fchmodat, (int at, const char *path, int mode, int flags)) {
    return ORIGINAL(fchmodat)(at, for_writing(at, path, NEEDS), mode, flags);
}

DEFINE(int, mkdirat, (int at, const char *path, int mode)) {
    return with_errno(KERNEL(mkdirat, at, for_writing(at, path, CREATES), mode));
}

DEFINE(int, unlinkat, (int at, const char *path, int flags)) {
    long result = KERNEL(unlinkat, at, for_writing(at, path, flags ? NEEDS : REMOVES), flags);
    if (result == -ENOTEMPTY && set_aside_if_all_hidden(at, path)) result = 0;
    if (!result && flags & AT_REMOVEDIR) after_moving(at, path);
    return with_errno(result);
}

DEFINE(int, remove, (const char *path)) {
    if (!our_unlinkat(HERE, path, 0)) return 0;
    return errno == EISDIR ? our_unlinkat(HERE, path, AT_REMOVEDIR) : -1;
}

DEFINE(int, renameat2, (int at, const char *old, int to, const char *new, unsigned flags)) {
    const char *source = for_writing(at, old, REMOVES);
    if (old && !before_moving(at, old)) source = NOWHERE;
    const char *target =
        for_writing(to, new, flags & RENAME_WITHOUT_REPLACING ? CREATES : REPLACES);
    long result = flags ? KERNEL(renameat2, at, source, to, target, flags)
                        : KERNEL(renameat, at, source, to, target);
    if (!result) {
        after_moving(at, old);
        after_moving(to, new);
    }
    return with_errno(result);
}

/* A hard link to an edited file would hold the edit, so the job gets a copy of the frozen form. */
static NOINLINE bool copy_if_frozen(int at, const char *old, int to, const char *new) {
    char target[PATH_SIZE];
    const char *copy = for_reading(at, old, LOOKS_AT_LINK);
    if (copy == old || !new || !locate(to, for_writing(to, new, CREATES), target)) return false;
    return copy_file(copy, target, O_EXCL);
}

DEFINE(int, linkat, (int at, const char *old, int to, const char *new, int flags)) {
    if (copy_if_frozen(at, old, to, new)) return 0;
    const char *source = for_writing(at, old, NEEDS);
    return with_errno(KERNEL(linkat, at, source, to, for_writing(to, new, CREATES), flags));
}

DEFINE(int, symlinkat, (const char *target, int at, const char *path)) {
    long result = KERNEL(symlinkat, target, at, for_writing(at, path, CREATES));
    if (!result) after_moving(at, path);
    return with_errno(result);
}

#define SHORT_FORM(name, parameters, call) \
    DEFINE(int, name, parameters) { return call; }
SHORT_FORM(chmod, (const char *path, int mode), our_fchmodat(HERE, path, mode, 0))
SHORT_FORM(mkdir, (const char *path, int mode), our_mkdirat(HERE, path, mode))
SHORT_FORM(unlink, (const char *path), our_unlinkat(HERE, path, 0))
SHORT_FORM(rmdir, (const char *path), our_unlinkat(HERE, path, AT_REMOVEDIR))
SHORT_FORM(link, (const char *old, const char *new), our_linkat(HERE, old, HERE, new, 0))
SHORT_FORM(symlink, (const char *target, const char *path), our_symlinkat(target, HERE, path))
SHORT_FORM(rename, (const char *old, const char *new), our_renameat2(HERE, old, HERE, new, 0))
SHORT_FORM(renameat, (int at, const char *old, int to, const char *new),
           our_renameat2(at, old, to, new, 0))

/* libuv, Rust and coreutils make some calls by number. */
DEFINE(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
    switch (job.library ? number : -1) {
#ifdef SYS_open
    case SYS_open: return our_openat(HERE, (char *)a, b, c);
    case SYS_unlink: return our_unlink((char *)a);
    case SYS_rename: return our_rename((char *)a, (char *)b);
#endif
    case SYS_openat: return our_openat(a, (char *)b, c, d);
    case SYS_unlinkat: return our_unlinkat(a, (char *)b, c);
    case SYS_renameat: return our_renameat(a, (char *)b, c, (char *)d);
    case SYS_renameat2: return our_renameat2(a, (char *)b, c, (char *)d, e);
    case SYS_statx: b = (long)for_reading(a, (char *)b, looking(c));
    }
    return with_errno(kernel(number, a, b, c, d, e, f));
}

/* ---- Listing a folder that has changed: leave out what is hidden, and add what has gone ---- */

enum { MOST_LISTINGS = 64 };
static struct listing {
    DIR *stream;
    struct entry *folder, *last_added;
    bool has_gone;
    struct dirent item;
} listings[MOST_LISTINGS];

static struct listing *listing_of(DIR *stream) {
    for (int at = 0; stream && at < MOST_LISTINGS; at++)
        if (listings[at].stream == stream) return &listings[at];
    return NULL;
}

static NOINLINE DIR *begin_listing(DIR *stream) {
    char real[PATH_SIZE];
    struct facts now;
    if (!stream || !job.is_frozen || job.is_git || !locate(dirfd(stream), "", real)) return stream;
    struct entry *folder = find(real);
    if (!folder || !(folder->was.flags & FOLDER)) return stream;
    bool is_there = look(real, &now);
    if (is_there && now.changed < frozen.taken) return stream;
    for (struct listing *listing = listings; listing < listings + MOST_LISTINGS; listing++)
        if (__sync_bool_compare_and_swap(&listing->stream, NULL, stream)) {
            listing->folder = listing->last_added = folder;
            listing->has_gone = !is_there;
            break;
        }
    return stream;
}

/* The next frozen name that the project's folder no longer has. */
static struct dirent *next_missing(struct listing *listing) {
    const char *folder = listing->folder->path;
    for (struct entry *file; (file = next_under(folder, listing->last_added));) {
        listing->last_added = file;
        const char *name = name_of(file->path);
        bool is_direct = name - file->path <= (long)strlen(folder) + 1;
        if (!is_direct || strlen(name) > NAME_MAX || exists(file->path) || !is_frozen(file))
            continue;
        listing->item = (struct dirent){.d_ino = 1, .d_reclen = sizeof listing->item};
        listing->item.d_type = file->was.flags & FOLDER ? DT_DIR : DT_REG;
        strcpy(listing->item.d_name, name);
        return &listing->item;
    }
    return NULL;
}

WRAP(DIR *, opendir, (const char *path)) {
    return begin_listing(ORIGINAL(opendir)(for_reading(HERE, path, LOOKS)));
}

WRAP(DIR *, fdopendir, (int fd)) { return begin_listing(ORIGINAL(fdopendir)(fd)); }

WRAP(struct dirent *, readdir, (DIR * stream)) {
    struct listing *listing = job.is_frozen ? listing_of(stream) : NULL;
    if (!listing) return ORIGINAL(readdir)(stream);
    int earlier_error = errno;
    struct dirent *item;
    errno = 0;
    while ((item = ORIGINAL(readdir)(stream))) {
        bool is_stand_in = listing->has_gone && item->d_name[strspn(item->d_name, ".")];
        if (!is_stand_in && !is_hidden(listing->folder, item->d_name)) break;
    }
    if (!item && errno) return NULL;
    errno = earlier_error;
    return item ? item : next_missing(listing);
}

DEFINE(struct dirent *, readdir64, (DIR * stream)) { return our_readdir(stream); }

WRAP(void, rewinddir, (DIR * stream)) {
    struct listing *listing = listing_of(stream);
    if (listing) listing->last_added = listing->folder;
    ORIGINAL(rewinddir)(stream);
}

WRAP(int, closedir, (DIR * stream)) {
    struct listing *listing = listing_of(stream);
    if (listing) __atomic_store_n(&listing->stream, NULL, __ATOMIC_RELEASE);
    return ORIGINAL(closedir)(stream);
}
