/* A program that has nothing to do with RDMA, and with -DLIBRARY the library that it opens. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#ifdef LIBRARY
static void *look(void *path) { return fopen(path, "r"); }

/* The loader's lock is held here. */
__attribute__((constructor)) static void start(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, look, "/dev/null");
	pthread_join(thread, NULL);
}
#else
int main(int argc, char **argv)
{
	alarm(60);
	if (dlerror() || dlopen("/nowhere", RTLD_NOW) || access("/", F_OK) || !dlerror())
		return 1;
	return !dlopen(argv[1], RTLD_NOW);
}
#endif
