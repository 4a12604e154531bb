/* Text, paths and files, behind libc's back. */
#include "library.h"
#include <dirent.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>

/* Not libc's syscall(): we stand in for that, and allocators call it before dlsym can work. */
long kernel(long number, long a, long b, long c, long d, long e, long f) {
#if defined __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined __aarch64__
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#else
#error "tpython runs on x86-64 and arm64"
#endif
}

char *join(char *out, const char **parts) {
    size_t size = 0;
    for (; *parts; parts++) {
        size_t more = strlen(*parts);
        if (size + more >= PATH_SIZE) {
            size = 0;
            break;
        }
        memmove(out + size, *parts, more);
        size += more;
    }
    out[size] = 0;
    return out;
}

/* The number in decimal, at the end of `out`, which is filled with zeros. */
char *digits(char *out, uint64_t number) {
    char *first = out + NUMBER_SIZE - 1;
    do *--first = '0' + number % 10;
    while (number /= 10);
    return first;
}

/* Spaces before the number and letters after it are passed over, as CUDA does. Else -1. */
long number_in(const char *text) {
    text += strspn(text, " \t+");
    long number = *text >= '0' && *text <= '9' ? 0 : -1;
    for (; *text >= '0' && *text <= '9' && number < INT32_MAX; text++)
        number = number * 10 + *text - '0';
    return number;
}

bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* Whether a list with spaces between its words has this one. */
bool is_among(const char *word, const char *list) {
    size_t size = strlen(word);
    for (const char *at = list; size && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (!at[size] || at[size] == ' ')) return true;
    return false;
}

/* Not getenv(), which bash replaces with its own. */
const char *value_in(char *const *env, const char *name) {
    size_t size = strlen(name);
    for (; env && *env; env++)
        if (!strncmp(*env, name, size) && (*env)[size] == '=') return *env + size + 1;
    return NULL;
}

/* FNV-1a. */
uint64_t hash(const char *text, size_t size) {
    uint64_t sum = 0xcbf29ce484222325;
    while (size--) sum = (sum ^ (unsigned char)*text++) * 0x100000001b3;
    return sum;
}

const char *name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Whether `path` is `top` or lies under it. */
bool is_under(const char *path, const char *top) {
    size_t size = strlen(top);
    return size && starts_with(path, top) && (size == 1 || !path[size] || path[size] == '/');
}

/* Where a descriptor or the working directory is, without a closing slash. Returns its length. */
static long path_of_descriptor(int fd, char *out) {
    char link[16 + NUMBER_SIZE] = "/proc/self/cwd";
    if (fd != AT_FDCWD) strcat(strcpy(link, "/proc/self/fd/"), DIGITS(fd));
    long size = KERNEL(readlinkat, AT_FDCWD, link, out, PATH_SIZE - 1);
    if (size <= 0 || size == PATH_SIZE - 1 || *out != '/') return -1;
    out[size] = 0;
    if (ends_with(out, " (deleted)")) size -= strlen(" (deleted)");
    return size == 1 ? 0 : size;
}

/* The absolute path, with links resolved in all but its last part. Nothing needs to exist. */
bool real_path(int at, const char *path, char *out) {
    if (strlen(path) >= PATH_SIZE) return false;
    size_t known = name_of(path) - path; /* The longest leading folder that exists. */
    int fd = -1;
    while (known) {
        memcpy(out, path, known);
        out[known] = 0;
        if ((fd = KERNEL(openat, at, out, O_PATH | O_DIRECTORY | O_CLOEXEC)) >= 0) break;
        out[known - 1] = 0;
        known = name_of(out) - out;
    }
    long size = fd < 0 && *path == '/' ? 0 : path_of_descriptor(fd < 0 ? at : fd, out);
    if (fd >= 0) KERNEL(close, fd);
    if (size < 0 || size + strlen(path + known) + 2 > PATH_SIZE) return false;
    for (const char *part = path + known; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && starts_with(part, "..")) {
            while (size && out[--size] != '/') continue;
        } else if (length > 1 || (length && *part != '.')) {
            out[size] = '/';
            memcpy(out + size + 1, part, length);
            size += length + 1;
        }
        part += length;
    }
    strcpy(out + size, size ? "" : "/");
    return true;
}

/* The kernel's struct statx, which old headers lack. */
struct extended_status {
    uint32_t mask, unused[6];
    uint16_t mode, padding;
    uint64_t inode, size, more_unused[2];
    struct {
        int64_t seconds;
        uint32_t nanoseconds, padding;
    } accessed, born, changed, modified;
    uint64_t rest[16];
};
enum { ASK_THE_SERVER = 0x2000, USUAL_FIELDS = 0x7ff, BIRTH = 0x800 };
#define NANOSECONDS(seconds, rest) (int64_t)((uint64_t)(seconds)*1000000000 + (rest))

/* Like stat, but never answered from the cache of a network file system. */
bool look(const char *path, struct facts *out) {
    struct extended_status now;
    long error = KERNEL(statx, AT_FDCWD, path, ASK_THE_SERVER, USUAL_FIELDS | BIRTH, &now);
    if (!error) {
        *out = (struct facts){.size = now.size, .inode = now.inode, .mode = now.mode};
        out->modified = NANOSECONDS(now.modified.seconds, now.modified.nanoseconds);
        out->changed = NANOSECONDS(now.changed.seconds, now.changed.nanoseconds);
        if (now.mask & BIRTH) out->born = NANOSECONDS(now.born.seconds, now.born.nanoseconds);
        return true;
    }
    struct stat old; /* Old kernels and some containers have no statx. */
    if (error == -ENOENT || KERNEL(newfstatat, AT_FDCWD, path, &old, 0)) return false;
    *out = (struct facts){.size = old.st_size, .inode = old.st_ino, .mode = old.st_mode};
    out->modified = NANOSECONDS(old.st_mtim.tv_sec, old.st_mtim.tv_nsec);
    out->changed = NANOSECONDS(old.st_ctim.tv_sec, old.st_ctim.tv_nsec);
    return true;
}

bool exists(const char *path) { return !KERNEL(newfstatat, AT_FDCWD, path, &(struct stat){0}, 0); }

int open_file(const char *path, int flags, int mode) {
    return KERNEL(openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NONBLOCK, mode);
}

/* Zeroed memory, straight from the kernel. */
void *allocate(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    long address = KERNEL(mmap, NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    return address < 0 ? NULL : (void *)address;
}

/* A file's content with a NUL after it, or nothing. A mapped file could vanish on NFS. */
struct content load(const char *path) {
    int fd = open_file(path, O_RDONLY, 0);
    if (fd < 0) return (struct content){0};
    long size = KERNEL(lseek, fd, 0, SEEK_END);
    char *start = size > 0 ? allocate(size + 1) : NULL;
    for (long done = 0, more = 1; start && done < size && more > 0; done += more)
        more = KERNEL(pread64, fd, start + done, size - done, done);
    KERNEL(close, fd);
    return (struct content){start, start ? start + size : NULL};
}

void unload(struct content content) {
    if (content.start) KERNEL(munmap, content.start, content.end - content.start + 1);
}

bool write_field(int fd, const char *field) {
    return KERNEL(write, fd, field, strlen(field) + 1) == (long)strlen(field) + 1;
}

NOINLINE bool same_content(const char *one, const char *other) {
    char these[PATH_SIZE], those[PATH_SIZE];
    int first = open_file(one, O_RDONLY, 0), second = open_file(other, O_RDONLY, 0);
    long size;
    while ((size = KERNEL(read, first, these, sizeof these)) > 0)
        if (KERNEL(read, second, those, size) != size || memcmp(these, those, size)) break;
    KERNEL(close, first);
    KERNEL(close, second);
    return size == 0;
}

bool copy_file(const char *source, const char *target, int flags) {
    struct facts about;
    int from = look(source, &about) && S_ISREG(about.mode) ? open_file(source, O_RDONLY, 0) : -1;
    if (from < 0) return false;
    int to = open_file(target, O_WRONLY | O_CREAT | flags, about.mode & 0777);
    long size;
    do size = KERNEL(sendfile, to, from, NULL, 1 << 30);
    while (size > 0);
    KERNEL(close, from);
    return !KERNEL(close, to) && size == 0;
}

NOINLINE void make_folders(const char *path) {
    char part[PATH_SIZE];
    for (char *slash = JOIN(part, path, "/"); *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        KERNEL(mkdirat, AT_FDCWD, part, 0777);
        *slash = '/';
    }
}

/* Go through a folder's names until `test` says yes. */
NOINLINE bool any_name_in(const char *folder, name_test *test, const void *context) {
    _Alignas(struct dirent) char items[2 * sizeof(struct dirent)];
    int fd = open_file(folder, O_RDONLY | O_DIRECTORY, 0);
    bool found = false;
    for (long size; !found && (size = KERNEL(getdents64, fd, items, sizeof items)) > 0;)
        for (char *at = items; !found && at < items + size; at += ((struct dirent *)at)->d_reclen) {
            const char *name = ((struct dirent *)at)->d_name;
            found = strcmp(name, ".") && strcmp(name, "..") && test(name, context);
        }
    KERNEL(close, fd);
    return found;
}

/* Signals wait meanwhile, or a handler that writes a file would wait for its own thread. */
struct lock lock_file(const char *path, int flags) {
    struct lock lock;
    KERNEL(rt_sigprocmask, SIG_BLOCK, &(uint64_t){-1}, &lock.signals, sizeof lock.signals);
    lock.fd = open_file(path, O_RDWR | O_NOFOLLOW | flags, 0600);
    KERNEL(flock, lock.fd, LOCK_EX);
    return lock;
}

/* False if what was written is lost. Closing alone would leave the lock to a forked child. */
bool unlock_file(struct lock lock) {
    KERNEL(flock, lock.fd, LOCK_UN);
    bool closed = !KERNEL(close, lock.fd);
    KERNEL(rt_sigprocmask, SIG_SETMASK, &lock.signals, NULL, sizeof lock.signals);
    return closed;
}
