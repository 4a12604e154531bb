/* Keep the variables that choose GPUs, such as CUDA_VISIBLE_DEVICES, within the job's GPUs. */
#include "library.h"

enum { MOST_GPUS = 64, NONE = -1 };

/* A list with commas, as far as the driver would read it. */
struct list {
    const char *items[MOST_GPUS];
    int count;
};

static void split(const char *text, struct list *list) {
    for (list->count = 0; text && list->count < MOST_GPUS;) {
        text += strspn(text, " \t");
        if (number_in(text) < 0 && !starts_with(text, "GPU-") && !starts_with(text, "MIG-")) break;
        list->items[list->count++] = text;
        if ((text = strchr(text, ','))) text++;
    }
}

/* Which of the job's GPUs an item names, by its number or by the start of its UUID. */
static int named_gpu(const char *item, const struct list *ours, const struct list *uuids) {
    long number = number_in(item);
    for (int gpu = 0; gpu < ours->count; gpu++) {
        const char *uuid = gpu < uuids->count ? uuids->items[gpu] : ours->items[gpu];
        if (number >= 0 ? number == number_in(ours->items[gpu])
                        : !strncmp(item, uuid, strcspn(item, ", ")))
            return gpu;
    }
    return NONE;
}

/* A number below the count, which is not one of the job's own, stands for one of the GPUs that
 * have no such number, in order. So the map is one-to-one, and can be applied twice. */
static int counted_gpu(long number, const struct list *ours) {
    if (number < 0 || number >= ours->count) return NONE;
    long place = number;
    for (int gpu = 0; gpu < ours->count; gpu++) {
        long own = number_in(ours->items[gpu]);
        if (own == number) return NONE;
        if (own >= 0 && own < number) place--;
    }
    for (int gpu = 0; gpu < ours->count; gpu++) {
        long own = number_in(ours->items[gpu]);
        if ((own < 0 || own >= ours->count) && place-- == 0) return gpu;
    }
    return NONE;
}

static int any_free_gpu(long number, int count, uint64_t used) {
    for (int step = 0; step < count; step++) {
        int gpu = ((number < 0 ? 0 : number) + step) % count;
        if (!(used >> gpu & 1)) return gpu;
    }
    return NONE;
}

/* Give each item one of the job's GPUs, while they last. */
static NOINLINE void choose(const struct list *asked, char *out) {
    struct list ours, uuids;
    split(job.values[GPUS], &ours);
    split(job.values[UUIDS], &uuids);
    signed char chosen[MOST_GPUS];
    memset(chosen, NONE, sizeof chosen);
    uint64_t used = 0;
    enum { BY_NAME, BY_COUNTING, ANY };
    for (int way = BY_NAME; way <= ANY; way++)
        for (int at = 0; at < asked->count; at++) {
            const char *item = asked->items[at];
            int gpu = way == BY_NAME       ? named_gpu(item, &ours, &uuids)
                      : way == BY_COUNTING ? counted_gpu(number_in(item), &ours)
                                           : any_free_gpu(number_in(item), ours.count, used);
            if (chosen[at] != NONE || gpu == NONE || used >> gpu & 1) continue;
            chosen[at] = gpu;
            used |= 1ULL << gpu;
        }
    *out = 0;
    for (int at = 0; at < asked->count; at++) {
        if (chosen[at] == NONE) continue;
        if (*out) strcat(out, ",");
        strncat(out, ours.items[chosen[at]], strcspn(ours.items[chosen[at]], ","));
    }
}

/* Only the job's first such change is reported. */
static NOINLINE void report(const char *name, const char *asked, const char *given) {
    char text[PATH_SIZE];
    int fd = open_file(in_notes(text, "fenced", ""), O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (fd < 0) return;
    KERNEL(close, fd);
    JOIN(text, asked ? "was set to " : "was unset", asked ? asked : "", " in the job. It becomes ",
         *given ? given : "empty", ", so that the job stays on its own GPUs.");
    note(name, text);
}

/* The value that stands for `asked`, which is NULL for none. `out` has room for the job's list. */
const char *within_fence(const char *name, const char *asked, char *out) {
    struct list items;
    split(asked ? asked : job.values[GPUS], &items);
    choose(&items, out);
    const char *given = out;
    /* What the driver cannot read hides all GPUs. Another reader might still find a number. */
    if (asked && !items.count) given = strpbrk(asked, "0123456789") ? "-1" : asked;
    if (!asked || strcmp(asked, given)) report(name, asked, given);
    return given;
}

/* Go through the fenced variables, starting with NULL. Each name is copied to `out`. */
const char *next_fenced_name(const char *previous, char *out) {
    const char *name = previous ? previous + strcspn(previous, " ") : job.values[FENCE];
    name += strspn(name, " ");
    size_t size = strcspn(name, " ");
    if (!job.is_fenced || !size || size >= NAME_SIZE) return NULL;
    *out = 0;
    strncat(out, name, size);
    return name;
}

/* In any other order, the job's numbers could name a colleague's GPUs. */
bool holds_order(void) { return job.is_fenced && !strcmp(job.values[ORDER], "PCI_BUS_ID"); }

const char *order_within_fence(const char *asked) {
    const char *given = job.values[ORDER];
    if (asked && strcmp(asked, given)) report(variable_names[ORDER], asked, given);
    return given;
}

static bool is_order(const char *name) { return !strcmp(name, variable_names[ORDER]); }

static bool is_fenced(const char *name) {
    if (!job.is_fenced || !name) return false;
    return (is_order(name) ? holds_order() : is_among(name, job.values[FENCE])) && !job_is_over();
}

static int set_within_fence(const char *name, const char *asked) {
    char buffer[strlen(job.values[GPUS]) + 1];
    const char *now = value_in(environ, name);
    const char *given =
        is_order(name) ? order_within_fence(asked) : within_fence(name, asked, buffer);
    return now && !strcmp(now, given) ? 0 : set_variable(name, given);
}

/* Bring this process's own variables within the fence. */
void raise_fence(void) {
    char name[NAME_SIZE];
    for (const char *at = NULL; (at = next_fenced_name(at, name));)
        if (is_fenced(name)) set_within_fence(name, value_in(environ, name));
}

WRAP(int, setenv, (const char *name, const char *value, int replaces)) {
    if (replaces && is_fenced(name)) return set_within_fence(name, value);
    return ORIGINAL(setenv)(name, value, replaces);
}

int set_variable(const char *name, const char *value) { return ORIGINAL(setenv)(name, value, 1); }

WRAP(int, unsetenv, (const char *name)) {
    return is_fenced(name) ? set_within_fence(name, NULL) : ORIGINAL(unsetenv)(name);
}

WRAP(int, putenv, (char *setting)) {
    char name[NAME_SIZE] = "";
    size_t size = strcspn(setting, "=");
    if (size < NAME_SIZE) memcpy(name, setting, size);
    if (is_fenced(name)) return set_within_fence(name, setting[size] ? setting + size + 1 : NULL);
    return ORIGINAL(putenv)(setting);
}

WRAP(int, clearenv, (void)) {
    int result = ORIGINAL(clearenv)();
    raise_fence();
    if (job.is_fenced && *job.values[ORDER]) set_variable(variable_names[ORDER], job.values[ORDER]);
    return result;
}
