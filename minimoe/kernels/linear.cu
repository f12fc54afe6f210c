#include "products/linear.cu"  // a path that C++ programs include
