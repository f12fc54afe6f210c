#include "routing/add_norm_route.cu"  // a path that C++ programs include
