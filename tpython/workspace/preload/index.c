/* Read the index of frozen files, and find paths in it. docs/formats.md has its layout. */
#include "library.h"

struct frozen frozen;

enum { VERSION = 3 };
struct header {
    int64_t version, count, taken;
};

/* A bit for each name. Most calls are about data, and end when they find its bit unset. */
static uint8_t *name_bits;
static uint64_t name_mask;
/* The root's real path, if this machine mounts it elsewhere. */
static char root_here[PATH_SIZE];

static void add_name(const char *name) {
    uint64_t bit = hash(name, strlen(name)) >> 8 & name_mask;
    name_bits[bit / 8] |= 1 << bit % 8;
}

bool may_be_frozen(const char *name, size_t size) {
    uint64_t bit = hash(name, size) >> 8 & name_mask;
    return name_bits[bit / 8] >> bit % 8 & 1;
}

/* The next string. Past the end, `rest` becomes empty and NULL. */
static const char *take_field(struct content *rest) {
    char *field = rest->start, *end = field ? memchr(field, 0, rest->end - field) : NULL;
    rest->start = end ? end + 1 : NULL;
    return end ? field : "";
}

/* False if it is damaged. */
bool read_index(struct content content) {
    const struct header *header = (const void *)content.start;
    size_t size = content.end - content.start;
    if (size < sizeof *header || header->version != VERSION) return false;
    if ((uint64_t)header->count > (size - sizeof *header) / sizeof(struct row)) return false;
    const struct row *rows = (const void *)(header + 1);
    for (name_mask = 1023; name_mask < 128 * (uint64_t)header->count;) name_mask += name_mask + 1;
    frozen.first = allocate(header->count * sizeof(struct entry) + name_mask / 8 + 1);
    if (!frozen.first) return false;
    frozen.end = frozen.first + header->count;
    frozen.taken = header->taken;
    name_bits = (uint8_t *)frozen.end;

    struct content rest = {(char *)(rows + header->count), content.end};
    frozen.root = take_field(&rest);
    frozen.awaited = take_field(&rest);
    frozen.submitter = take_field(&rest);
    for (struct entry *file = frozen.first; file < frozen.end; file++) {
        file->was = *rows++;
        file->path = take_field(&rest);
        file->copy = take_field(&rest);
        file->mirror = take_field(&rest);
        if (*file->path != '/') return false;
        add_name(name_of(file->path));
    }
    const char *always[] = {"", ".", "..", "__init__.py"}; /* They may lead to any folder. */
    for (size_t at = 0; at < sizeof always / sizeof *always; at++) add_name(always[at]);

    char inside[PATH_SIZE];
    bool found = real_path(AT_FDCWD, JOIN(inside, frozen.root, "/"), root_here);
    if (!found || !strcmp(root_here, frozen.root)) *root_here = 0;
    return rest.start == content.end;
}

/* The first entry that does not sort before `path`. */
static struct entry *first_from(const char *path) {
    struct entry *low = frozen.first, *high = frozen.end;
    while (low < high) {
        struct entry *middle = low + (high - low) / 2;
        if (strcmp(middle->path, path) < 0) low = middle + 1;
        else high = middle;
    }
    return low;
}

struct entry *find(const char *path) {
    struct entry *found = first_from(path);
    return found < frozen.end && !strcmp(found->path, path) ? found : NULL;
}

NOINLINE struct entry *find_folder_of(const char *path) {
    char folder[PATH_SIZE];
    char *slash = strrchr(JOIN(folder, path), '/');
    if (!slash) return NULL;
    *slash = 0;
    return find(slash == folder ? "/" : folder);
}

/* Go through `folder` itself and all under it. Start with no `previous`; NULL is the end. */
struct entry *next_under(const char *folder, struct entry *previous) {
    struct entry *file = previous ? previous + 1 : first_from(folder);
    for (; file < frozen.end && starts_with(file->path, folder); file++)
        if (is_under(file->path, folder)) return file;
    return NULL;
}

/* Put `replacement` in place of the first `size` bytes of `path`. */
static bool replace_start(char *path, size_t size, const char *replacement) {
    size_t new_size = strlen(replacement), rest = strlen(path + size) + 1;
    if (new_size + rest > PATH_SIZE) return false;
    memmove(path + new_size, path + size, rest);
    memcpy(path, replacement, new_size);
    return true;
}

/* A call's path, as the index would name it. */
bool locate(int at, const char *path, char *out) {
    if (!real_path(at, path, out)) return false;
    size_t size = strlen(job.values[WORKSPACE]);
    if (is_under(out, job.values[WORKSPACE]) && starts_with(out + size, "/gone/"))
        return replace_start(out, size + strlen("/gone"), ""); /* A folder's stand-in. */
    return !is_under(out, root_here) || replace_start(out, strlen(root_here), frozen.root);
}
