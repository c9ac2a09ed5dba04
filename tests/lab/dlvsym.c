/* Calls libibverbs as NCCL does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

int main(void)
{
	const char *(*name)(int) = dlvsym(dlopen("libibverbs.so", RTLD_NOW), "ibv_wc_status_str", "IBVERBS_1.1");
	return !name || strcmp(name(1), "local length error");
}
