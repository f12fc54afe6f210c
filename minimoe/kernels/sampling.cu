#include "sampling/sampling.cu"  // a path that C++ programs include
