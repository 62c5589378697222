// A shard's place in the whole grid, and the checks of a checked kernel. shard_table.py lays out
// the table.
#pragma once

#include <sys/mman.h>

namespace gpusched {

struct Rows {
    int64_t tagged, address, stride, size;
    struct {
        int64_t low, span;
    } allowed[2];  // to loads, and to stores
};

struct Shard {
    unsigned first_block[3], grid[3], is_cut[3], first_slice;
    uint64_t* note;
    char padding[16];
    Rows rows[32];
};

}  // namespace gpusched

extern "C" {
__attribute__((externally_visible)) gpusched::Shard gpusched_shard;
}

#ifdef GPUSCHED_CHECKED
#define GPUSCHED_UNCHECKED __attribute__((no_sanitize_thread, noinline))

// g++ reports each access but cannot redirect it. So for the launch, each array's rows are copied
// into a reservation as large as the whole array, where a stray access does no harm.
namespace gpusched {

static char* reserved[32];
static unsigned arrays;  // with the unused first entry

__attribute__((no_sanitize_thread, always_inline)) inline int64_t margin(const Rows& rows) {
    return (rows.size + (1 << 20)) & -4096;
}

GPUSCHED_UNCHECKED static void check(const void* address, int64_t width, int writes) {
    const Shard& shard = gpusched_shard;
    for (unsigned index = 1; index < arrays && width; index++) {
        const Rows& rows = shard.rows[index];
        const int64_t offset = (const char*)address - reserved[index] - margin(rows);
        if (offset < -margin(rows) || offset >= 2 * margin(rows)) continue;
        const int64_t slice = shard.is_cut[0] ? blockIdx.x : shard.is_cut[1] ? blockIdx.y : blockIdx.z;
        const int64_t own = offset - slice * rows.stride - rows.allowed[writes].low;
        if (offset < 0 || offset + width > rows.size || own < 0 || own + width > rows.allowed[writes].span)
            shard.note[0] = rows.tagged + offset, shard.note[1] = 2 * slice + writes;
    }
}

static void copy_rows(unsigned index, unsigned slices, bool outwards) {
    const Rows& rows = gpusched_shard.rows[index];
    const auto [low, span] = rows.allowed[outwards];
    int64_t start = gpusched_shard.first_slice * rows.stride + low;
    int64_t end = start + (slices - 1) * rows.stride + span;
    start = start < 0 ? 0 : start, end = end > rows.size ? rows.size : end;
    char *real = (char*)rows.address + start, *mirror = reserved[index] + margin(rows) + start;
    if (start < end) memcpy(outwards ? real : mirror, outwards ? mirror : real, end - start);
}

static void mirror_rows(void* parameters, size_t bytes, unsigned slices) {
    unsigned index = 1;
    for (; index < 32 && gpusched_shard.rows[index].tagged; index++) {
        const Rows& rows = gpusched_shard.rows[index];
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        reserved[index] = (char*)mmap(nullptr, 3 * margin(rows), PROT_READ | PROT_WRITE, flags, -1, 0);
        if (reserved[index] == MAP_FAILED) fputs("no address space to check rows in\n", stderr), abort();
        copy_rows(index, slices, false);
        for (int64_t* word = (int64_t*)parameters; word < (int64_t*)parameters + bytes / 8; word++)
            if (*word == rows.tagged) *word = int64_t(reserved[index] + margin(rows));
    }
    arrays = index;
}

static void return_rows(unsigned slices) {
    for (unsigned index = 1, end = std::exchange(arrays, 0); index < end; index++) {
        copy_rows(index, slices, true);
        munmap(reserved[index], 3 * margin(gpusched_shard.rows[index]));
    }
}

}  // namespace gpusched

#define GPUSCHED_HOOK extern "C" __attribute__((used, externally_visible, visibility("hidden"))) GPUSCHED_UNCHECKED
#define GPUSCHED_HOOKS(kind, width)                                                         \
    GPUSCHED_HOOK void __tsan_##kind##read##width(void* p) { gpusched::check(p, width, 0); } \
    GPUSCHED_HOOK void __tsan_##kind##write##width(void* p) { gpusched::check(p, width, 1); }
#define GPUSCHED_WIDE_HOOKS(kind) \
    GPUSCHED_HOOKS(kind, 2) GPUSCHED_HOOKS(kind, 4) GPUSCHED_HOOKS(kind, 8) GPUSCHED_HOOKS(kind, 16)
GPUSCHED_HOOKS(, 1) GPUSCHED_WIDE_HOOKS() GPUSCHED_WIDE_HOOKS(unaligned_)
GPUSCHED_HOOK void __tsan_read_range(void* p, long width) { gpusched::check(p, width, 0); }
GPUSCHED_HOOK void __tsan_write_range(void* p, long width) { gpusched::check(p, width, 1); }
GPUSCHED_HOOK void __tsan_vptr_update(void*, void*) {}
GPUSCHED_HOOK void __tsan_init() {}

extern "C" void *__real_memcpy(void*, const void*, size_t), *__real_memset(void*, int, size_t);
GPUSCHED_HOOK void* __wrap_memcpy(void* target, const void* source, size_t size) {
    gpusched::check(source, size, 0), gpusched::check(target, size, 1);
    return __real_memcpy(target, source, size);
}
GPUSCHED_HOOK void* __wrap_memset(void* target, int value, size_t size) {
    gpusched::check(target, size, 1);
    return __real_memset(target, value, size);
}
#endif
