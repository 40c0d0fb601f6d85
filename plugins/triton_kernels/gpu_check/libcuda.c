// A stand-in for NVIDIA's driver library, with what Triton calls to load and start a kernel. It runs nothing.
#include <stdint.h>

enum { SUCCESS };

long launches;
// If set, it is given each launch's configuration and the addresses of its arguments.
void (*on_launch)(const void *configuration, void **arguments);

int cuLaunchKernelEx(const void *configuration, void *function, void **arguments, void **extra) {
  ++launches;
  if (on_launch) on_launch(configuration, arguments);
  return SUCCESS;
}

static int handle(void **made) { return *made = &launches, SUCCESS; }
int cuCtxGetCurrent(void **context) { return handle(context); }
int cuModuleLoadData(void **module, const void *image) { return handle(module); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return handle(function); }
int cuModuleUnload(void *module) { return SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, SUCCESS; }

// Every limit is high enough.
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 1 << 20, SUCCESS; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = 1024, SUCCESS; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return SUCCESS; }
int cuFuncSetCacheConfig(void *function, int configuration) { return SUCCESS; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { return *value = pointer, SUCCESS; }
