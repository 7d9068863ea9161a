#include "latentkv/latentkv.h"

const char* lkv_version(void) { return LATENTKV_VERSION; }
