#include "routing/top_k.cu"  // a path that C++ programs include
