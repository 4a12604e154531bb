/* The library that every process of a job preloads. It answers from the snapshot for files that
 * someone else has changed, and keeps the job on its GPUs. docs/workspace.md has the rule.
 *
 * This code may run after vfork, in a signal handler, or on a small stack. So it uses no malloc,
 * no stdio, no lock in memory, and only buffers of a fixed size. It talks to the kernel directly,
 * which leaves errno alone, and it needs no particular libc. It never stands in for dlsym, mmap or
 * malloc: that breaks CUDA. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#if !defined SYS_statx && defined __x86_64__ /* Old headers lack it. */
#define SYS_statx 332
#elif !defined SYS_statx
#define SYS_statx 291
#endif

/* Keeps a function's buffers off its caller's stack. */
#define NOINLINE __attribute__((noinline))
#define UNUSED __attribute__((unused))
#define EXPORT __attribute__((visibility("default")))

enum { PATH_SIZE = 1024, NAME_SIZE = 48, NUMBER_SIZE = 24 };
/* Stands for a file that the job must not find. */
#define NOWHERE "/proc/tpython-none"

/* ---- start.c: what tpython has told this process, and how to stand in for libc ---- */

enum variable { NOTES, WORKSPACE, STATE, JOB_ID, FENCE, GPUS, UUIDS, STEP, ORDER, VARIABLES };
extern struct job {
    const char *library;           /* This file's path. NULL while the library is switched off. */
    const char *values[VARIABLES]; /* Empty if unset. workspace/library.py sets them. */
    const char *name;              /* Its id, or a printed script's workspace. */
    bool is_frozen, is_fenced, is_shell, is_git, hides_ignored_usr1;
} job;
extern const char *const variable_names[VARIABLES];
extern char kept_variables[VARIABLES][4096]; /* As NAME=VALUE, for children that have lost them. */
bool job_is_over(void);

struct original {
    const char *name;
    void *function;
};
void *find_original(struct original *original);
/* DEFINE exports our_NAME as NAME. After WRAP, ORIGINAL(NAME) is the function that it hides. */
#define DEFINE(type, name, parameters) \
    EXPORT type our_##name parameters __asm__(#name); \
    type our_##name parameters
#define HIDES(name) \
    static struct original original_##name __attribute__((section("originals"), used)) = {#name, 0}
#define WRAP(type, name, parameters) \
    HIDES(name); \
    DEFINE(type, name, parameters)
#define ORIGINAL(name) ((__typeof__(&our_##name))find_original(&original_##name))

/* ---- system.c: text, paths and files, behind libc's back ---- */

/* Returns -errno on failure. */
long kernel(long number, long a, long b, long c, long d, long e, long f);
#define KERNEL(name, ...) KERNEL_SIX(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define KERNEL_SIX(number, a, b, c, d, e, f, ...) \
    kernel(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

/* Fills `out`, of PATH_SIZE bytes, which may be the first part. Too long a result is left empty. */
#define JOIN(out, ...) join(out, (const char *[]){__VA_ARGS__, NULL})
char *join(char *out, const char **parts);
#define DIGITS(number) digits((char[NUMBER_SIZE]){0}, number)
char *digits(char *out, uint64_t number);
long number_in(const char *text);
bool starts_with(const char *text, const char *start);
bool ends_with(const char *text, const char *end);
bool is_among(const char *word, const char *list);
const char *value_in(char *const *env, const char *name);
uint64_t hash(const char *text, size_t size);
const char *name_of(const char *path);
bool is_under(const char *path, const char *top);
bool real_path(int at, const char *path, char *out);

struct facts {
    int64_t size, modified, changed, born; /* Times are in nanoseconds. */
    uint64_t inode;
    uint32_t mode;
};
bool look(const char *path, struct facts *out);
bool exists(const char *path);
int open_file(const char *path, int flags, int mode);
void *allocate(size_t size);
struct content {
    char *start, *end;
};
struct content load(const char *path);
void unload(struct content content);
/* A file of fields has a NUL after each. */
#define EACH_FIELD(field, content) \
    for (const char *field = (content).start; field < (content).end; field += strlen(field) + 1)
bool write_field(int fd, const char *field);
bool same_content(const char *one, const char *other);
bool copy_file(const char *source, const char *target, int flags);
void make_folders(const char *path);
typedef bool name_test(const char *name, const void *context);
bool any_name_in(const char *folder, name_test *test, const void *context);
struct lock {
    int fd;
    uint64_t signals;
};
struct lock lock_file(const char *path, int flags);
bool unlock_file(struct lock lock);

/* ---- index.c: the frozen files and their folders. workspace/in_place.py writes it ---- */

enum { FOLDER = 1, TRUSTED = 2, CODE = 4, NAMED = 8, SEARCHED = 16, LEFT_OUT = 32, SOURCE = 64 };
struct row {
    int64_t size, modified, changed; /* Of the project's file, when it was frozen. */
    int64_t since;                   /* Other jobs' earlier writes do not count. */
    uint64_t inode, flags;
};
struct entry {
    struct row was;
    const char *path, *copy; /* A folder's copy is an empty stand-in. */
    const char *mirror;      /* Where a compiled library's copy has its usual neighbours. */
    /* What this process has learnt. `compared` is the change time at which the content was last
     * compared, negated if it differed. */
    int64_t compared;
    bool is_owned, is_noted;
};
extern struct frozen {
    struct entry *first, *end; /* Sorted by path. */
    const char *root, *awaited, *submitter;
    int64_t taken;
} frozen;
bool read_index(struct content content);
bool may_be_frozen(const char *name, size_t size);
struct entry *find(const char *path);
struct entry *find_folder_of(const char *path);
struct entry *next_under(const char *folder, struct entry *previous);
bool locate(int at, const char *path, char *out);

/* ---- journal.c: what this job and other jobs have written ---- */

char *in_notes(char *out, const char *name, const char *ending);
void note(const char *path, const char *message);
void say(const char *first, const char *second);
_Noreturn void give_up(const char *path);
void own(const char *path);
bool owns(const char *path);
void record_birth(int fd);
bool was_born_here(const char *path);
bool may_be_shared(const char *name);
void share(const char *path);
bool another_job_wrote(const struct entry *file);

/* ---- rule.c: which file a call gets ---- */

enum reading { LOOKS, LOOKS_AT_LINK, READS, LOADS };
enum writing { CREATES, APPENDS, REWRITES, REPLACES, REMOVES, NEEDS };
bool is_module(const char *path);
bool is_stale(struct entry *file);
bool is_frozen(struct entry *file);
bool is_new(const struct entry *folder, const char *name, char *module);
bool is_hidden(const struct entry *folder, const char *name);
bool return_to_working_folder(void);
const char *for_reading(int at, const char *path, enum reading how);
const char *for_writing(int at, const char *path, enum writing how);
bool before_moving(int at, const char *path);
void after_moving(int at, const char *path);
bool set_aside_if_all_hidden(int at, const char *path);

/* ---- watching.c: programs that cannot be entered, and compilers ---- */

enum program { ORDINARY, CLOSED, FOREIGN };
enum { PID_STAND_IN = 1 << 24 }; /* Added to a thread's id until its child has a pid. */
enum program kind_of(const char *program, bool may_be_script);
void watch(long pid, char *const *argv);
void rename_watch(long pid, long new_pid);
void stop_watching_launcher(long pid);
bool watched_program_wrote(const char *path);
void record_compiled(const char *path);
int64_t first_seen(const struct entry *source);
void after_child(long pid);
void after_children(bool all_have_ended);

/* ---- gpu_fence.c ---- */

bool holds_order(void);
const char *order_within_fence(const char *asked);
void raise_fence(void);
const char *next_fenced_name(const char *previous, char *out);
const char *within_fence(const char *name, const char *asked, char *out);
int set_variable(const char *name, const char *value);
