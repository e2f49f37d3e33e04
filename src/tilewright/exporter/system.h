/* What the runtime needs of the operating system and the processor. */
#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20, DISMISSED = -1 };

/* A thread of the pool, and the semaphore that it sleeps on. */
typedef struct Thread Thread;
static void work(Thread *thread);

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>

struct Thread {
    void *seat;
    HANDLE handle, semaphore;
    _Atomic bool is_dismissed;
};

static void *allocate(size_t bytes) { return _aligned_malloc(bytes ? bytes : 1, CACHE_LINE); }
static void release(void *memory) { _aligned_free(memory); }
static bool seek(FILE *file, int64_t offset, int origin) { return !_fseeki64(file, offset, origin); }
static int64_t tell(FILE *file) { return _ftelli64(file); }

static int usable_cores(void) {
    DWORD_PTR allowed, all;
    /* A mask covers only one group of CPUs. */
    if (GetActiveProcessorGroupCount() > 1 || !GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all))
        allowed = ~(DWORD_PTR)0;
    DWORD bytes = 0;
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
    char *records = malloc(bytes);
    int count = 0;
    if (records && GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &bytes))
        for (DWORD place = 0; place < bytes;) {
            SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *core = (void *)(records + place);
            count += (core->Processor.GroupMask[0].Mask & allowed) != 0;
            place += core->Size;
        }
    free(records);
    return count ? count : 1;
}

static uint64_t nanoseconds(void) {
    FILETIME now;
    GetSystemTimeAsFileTime(&now);
    return 100 * ((uint64_t)now.dwHighDateTime << 32 | now.dwLowDateTime);
}

/* The C library's vsnprintf is only an inline function around this. */
static void format_text(char *text, size_t room, const char *format, va_list arguments) {
    __stdio_common_vsprintf(
        _CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, room, format, NULL, arguments);
}

static FILE *open_file(const char *path) {
    int length = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = calloc((size_t)length + 1, sizeof *wide);
    if (!wide)
        return NULL;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    FILE *file = _wfopen(wide, L"rb");
    free(wide);
    return file;
}

static DWORD WINAPI enter(void *thread) {
    work(thread);
    return 0;
}

static bool start_thread(Thread *thread) {
    if (!(thread->semaphore = CreateSemaphoreW(NULL, 0, 2, NULL)))
        return false;
    if (!(thread->handle = CreateThread(NULL, 0, enter, thread, 0, NULL)))
        CloseHandle(thread->semaphore);
    return thread->handle;
}

static void nap(void) { SwitchToThread(); }
static void sleep_until_woken(Thread *thread) { WaitForSingleObject(thread->semaphore, INFINITE); }
static void wake(Thread *thread) { ReleaseSemaphore(thread->semaphore, 1, NULL); }

static void join(Thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    CloseHandle(thread->semaphore);
}

#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* macOS gives a thread less than kernels are compiled to count on. */
enum { STACK_BYTES = 2 << 20 };

struct Thread {
    void *seat;
    pthread_t handle;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int signals;
    _Atomic bool is_dismissed;
};

static void *allocate(size_t bytes) {
    size_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : CACHE_LINE;
    void *memory;
    if (alignment == HUGE_PAGE)
        bytes += -bytes % HUGE_PAGE;
    if (posix_memalign(&memory, alignment, bytes ? bytes : 1))
        return NULL;
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE)
        madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

#define format_text vsnprintf

static uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void release(void *memory) { free(memory); }
static FILE *open_file(const char *path) { return fopen(path, "rb"); }
static bool seek(FILE *file, int64_t offset, int origin) { return !fseeko(file, offset, origin); }
static int64_t tell(FILE *file) { return ftello(file); }

#ifdef __linux__
/* How many of the two numbers the file has. */
static int read_numbers(const char *path, long *first, long *second) {
    FILE *file = fopen(path, "r");
    if (!file)
        return 0;
    int count = fscanf(file, "%ld %ld", first, second);
    fclose(file);
    return count;
}

/* A core goes by the number of its first CPU. */
static long cores_of(const cpu_set_t *cpus) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, cpus)) {
            char path[80];
            long core = cpu, unused;
            snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
            read_numbers(path, &core, &unused);
            CPU_SET(core, &cores);
        }
    return CPU_COUNT(&cores);
}

static int usable_cores(void) {
    cpu_set_t allowed;
    bool has_mask = !sched_getaffinity(0, sizeof allowed, &allowed);
    long count = has_mask ? cores_of(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    long quota, period; /* of a container */
    if (read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period) == 2 && period && quota / period < count)
        count = quota / period;
    return count > 1 ? (int)count : 1;
}
#else
#include <sys/sysctl.h>

static int usable_cores(void) {
    int count = 1;
    sysctlbyname("hw.physicalcpu", &count, &(size_t){sizeof count}, NULL, 0);
    return count;
}
#endif

static void *enter(void *thread) {
    work(thread);
    return NULL;
}

static bool start_thread(Thread *thread) {
    thread->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    thread->condition = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool has_started = !pthread_create(&thread->handle, &attributes, enter, thread);
    pthread_attr_destroy(&attributes);
    return has_started;
}

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

static void sleep_until_woken(Thread *thread) {
    pthread_mutex_lock(&thread->mutex);
    while (!thread->signals)
        pthread_cond_wait(&thread->condition, &thread->mutex);
    thread->signals--;
    pthread_mutex_unlock(&thread->mutex);
}

static void wake(Thread *thread) {
    pthread_mutex_lock(&thread->mutex);
    thread->signals++;
    pthread_cond_signal(&thread->condition);
    pthread_mutex_unlock(&thread->mutex);
}

static void join(Thread *thread) {
    pthread_join(thread->handle, NULL);
    pthread_cond_destroy(&thread->condition);
    pthread_mutex_destroy(&thread->mutex);
}
#endif

enum { HAS_AVX512_VNNI = 1, HAS_AVX_VNNI = 2, HAS_AVX512_BF16 = 4, HAS_DOTPROD = 8, HAS_BF16 = 16 };
enum { HAS_AMX_TILE = 32, HAS_AMX_INT8 = 64, HAS_AMX_BF16 = 128 };

/* Bits of CPUID's leaf 1 (ECX) and leaf 7 (EBX), the extensions above, and bits of the register in
 * which the system says which vector registers it saves. */
typedef struct Features {
    uint32_t leaf1, leaf7, extensions, saved_registers;
} Features;

#ifdef __x86_64__
#include <cpuid.h>

static Features features_here(void) {
    Features here = {0};
    unsigned a, b, c, d;
    if (__get_cpuid(1, &a, &b, &c, &d))
        here.leaf1 = c;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
        here.leaf7 = b;
        here.extensions = c >> 11 & 1 ? HAS_AVX512_VNNI : 0;
        here.extensions |= (d >> 22 & 1 ? HAS_AMX_BF16 : 0) | (d >> 24 & 1 ? HAS_AMX_TILE : 0) |
                           (d >> 25 & 1 ? HAS_AMX_INT8 : 0);
        if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d))
            here.extensions |= (a >> 4 & 1 ? HAS_AVX_VNNI : 0) | (a >> 5 & 1 ? HAS_AVX512_BF16 : 0);
    }
    if (here.leaf1 & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(here.saved_registers), "=d"(d) : "c"(0));
    return here;
}
#elif defined __linux__
#include <sys/auxv.h>

static Features features_here(void) {
    return (Features){.extensions = (getauxval(AT_HWCAP) >> 20 & 1 ? HAS_DOTPROD : 0) |
                                    (getauxval(AT_HWCAP2) >> 14 & 1 ? HAS_BF16 : 0)};
}
#else
/* Every Arm CPU of Apple's has it. */
static Features features_here(void) { return (Features){.extensions = HAS_DOTPROD}; }
#endif

/* Linux ends a process that uses AMX's tiles unasked. Its leave holds for all the threads. */
#if defined __x86_64__ && defined __linux__
#include <sys/syscall.h>

static bool obtain_permissions(Features needed) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return !(needed.extensions & (HAS_AMX_TILE | HAS_AMX_INT8 | HAS_AMX_BF16)) ||
           !syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA);
}
#else
static bool obtain_permissions(Features needed) {
    (void)needed;
    return true;
}
#endif
