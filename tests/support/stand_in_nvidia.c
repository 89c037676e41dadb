/* Built as both libnvidia-ml.so.1 and libcuda.so.1. NVML describes the cards in STAND_IN_CARDS, as in "75:11,120:16"
   (capability and GiB), and a driver for the version in STAND_IN_CUDA.
   CUDA has no device, and writes the command line of each process that starts it to STAND_IN_CUDA_LOG. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6 };
enum { CUDA_NOT_INITIALIZED = 3, CUDA_NO_DEVICE = 100, CUDA_NOT_FOUND = 500 };

typedef struct { int capability, gib; } Card;
static Card cards[8];
static unsigned num_cards;

__attribute__((constructor)) static void read_cards(void) {
    const char *rest = getenv("STAND_IN_CARDS");
    for (int used; rest && sscanf(rest, "%d:%d%n", &cards[num_cards].capability, &cards[num_cards].gib, &used) == 2;) {
        num_cards++;
        rest += used + (rest[used] == ',');
    }
}

static int cuda_version(void) { return getenv("STAND_IN_CUDA") ? atoi(getenv("STAND_IN_CUDA")) : 13000; }

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInit(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "refused by the stand-in"; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = cuda_version(), SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = num_cards, SUCCESS; }
int nvmlDeviceGetIndex(Card *card, unsigned *index) { return *index = card - cards, SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *count, void *all) { return NVML_NOT_SUPPORTED; }

int nvmlSystemGetDriverVersion(char *text, unsigned room) {
    return snprintf(text, room, "%s", cuda_version() < 13000 ? "570.86" : "580.65"), SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    return *card = cards + index, index < num_cards ? SUCCESS : NVML_NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **card) {
    return nvmlDeviceGetHandleByIndex_v2(uuid[strlen(uuid) - 1] - '0', card);
}

int nvmlDeviceGetUUID(Card *card, char *text, unsigned room) {
    return snprintf(text, room, "GPU-00000000-0000-0000-0000-%012d", (int)(card - cards)), SUCCESS;
}

int nvmlDeviceGetName(Card *card, char *text, unsigned room) {
    return snprintf(text, room, "Stand-in sm_%d", card->capability), SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) {
    return *major = card->capability / 10, *minor = card->capability % 10, SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Card *card, uint64_t *total_free_used) {
    total_free_used[0] = total_free_used[1] = (uint64_t)card->gib << 30;
    return total_free_used[2] = 0, SUCCESS;
}

int cuInit(unsigned flags) {
    FILE *log = fopen(getenv("STAND_IN_CUDA_LOG"), "a");
    FILE *command = fopen("/proc/self/cmdline", "r");
    for (int letter; (letter = fgetc(command)) != EOF;) fputc(letter && letter != '\n' ? letter : ' ', log);
    fputc('\n', log);
    fclose(command);
    fclose(log);
    return CUDA_NO_DEVICE;
}

int cuDeviceGetCount(int *count) { return CUDA_NOT_INITIALIZED; }
int cuDriverGetVersion(int *version) { return *version = cuda_version(), SUCCESS; }

/* CUDA's runtime finds every call through this one, just before it starts the driver. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    if (!strcmp(name, "cuInit")) cuInit(0);
    if (status) *status = 1;
    return *function = NULL, CUDA_NOT_FOUND;
}

/* vLLM's kernels are linked against these. */
int cuPointerGetAttribute(void) { return CUDA_NO_DEVICE; }
int cuTensorMapEncodeTiled(void) { return CUDA_NO_DEVICE; }
