#include "routing/permute.cu"  // a path that C++ programs include
