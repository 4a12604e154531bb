/* Runs the library's path handling and its reading of the index alone, for AddressSanitizer.
 *
 *     harness PATHS INDEX...
 *
 * PATHS has a NUL after each path. For each, this prints its real path. For each index it prints
 * whether it is whole, and then looks up every path in it. */
#include "library.h"
#include <stdio.h>
#include <stdlib.h>

struct job job = {.values[WORKSPACE] = "/workspace"};

/* In a block of just its size, so that any step outside is caught. */
static struct content on_the_heap(const char *path) {
    struct content file = load(path);
    size_t size = file.end - file.start;
    char *copy = malloc(size);
    if (size) memcpy(copy, file.start, size);
    return (struct content){copy, copy + size};
}

int main(int count, char **words) {
    struct content paths = on_the_heap(words[1]);
    char *out = malloc(PATH_SIZE);
    EACH_FIELD (path, paths) {
        printf("%s%c", real_path(AT_FDCWD, path, out) ? out : "", 0);
        JOIN(out, JOIN(out, path, "/"), path);
    }
    for (int at = 2; at < count; at++) {
        bool is_whole = read_index(on_the_heap(words[at]));
        printf("%d%c", is_whole, 0);
        if (!is_whole) continue;
        EACH_FIELD (path, paths) {
            may_be_frozen(name_of(path), strlen(name_of(path)));
            if (locate(AT_FDCWD, path, out)) find_folder_of(out);
        }
        for (struct entry *file = NULL; (file = next_under("/", file));) find(file->path);
    }
}
