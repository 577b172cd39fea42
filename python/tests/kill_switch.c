// A library for LD_PRELOAD. It counts the calls that change files, and kills the process just before a chosen one.
#define _GNU_SOURCE
#include <dlfcn.h>

// <signal.h> would declare the functions below with their own types.
int raise(int signal);
enum { kSigkill = 9 };

long calls = 0;
long fatal_call = -1;

// Each takes up to five integers or pointers, and these are all passed in the same registers.
#define COUNT(name)                                                                          \
  long name(long a, long b, long c, long d, long e) {                                        \
    if (++calls == fatal_call) raise(kSigkill);                                              \
    return ((long (*)(long, long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d, e); \
  }

COUNT(write)
COUNT(pwrite)
COUNT(pwrite64)
COUNT(fsync)
COUNT(rename)
COUNT(renameat)
COUNT(renameat2)
COUNT(link)
COUNT(linkat)
COUNT(symlink)
COUNT(unlink)
COUNT(unlinkat)
COUNT(remove)
COUNT(mkdir)
COUNT(rmdir)
