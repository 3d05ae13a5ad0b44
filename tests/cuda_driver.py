"""A stand-in for NVIDIA's driver, to test which GPU a rank picks on a machine with none.

It has eight GPUs, honours CUDA_VISIBLE_DEVICES, and records the contexts that a process makes.
"""

import subprocess

SOURCE = r"""
#include <stdlib.h>
#include <string.h>
static int cards[8], count;
int contexts, current = -1;  /* a bit for each card, and a card */
int cuInit(int flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (count = 0, list = list ? list : "01234567"; *list; list++)
        if (*list != ',') cards[count++] = *list - '0';
    return count ? 0 : 100;
}
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid_v2(char *id, int device) { memset(id, 0, 16); id[15] = cards[device]; return 0; }
int cuDevicePrimaryCtxRetain(int **context, int device) {
    if (getenv("BUSY")) return 46;
    contexts |= 1 << cards[device];
    *context = &cards[device];
    return 0;
}
int cuCtxSetCurrent(int *context) { current = *context; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_DEVICE_UNAVAILABLE"; return 0; }
"""


def build(folder):
    """Gives the environment in which a process finds this driver."""
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "libcuda.so.1", "-"],
        input=SOURCE,
        text=True,
        check=True,
    )
    return {"LD_LIBRARY_PATH": str(folder)}


def uuid(card):
    return f"GPU-00000000-0000-0000-0000-{card:012}"
