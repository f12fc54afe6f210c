#include "products/pack.cu"  // a path that C++ programs include
