#include "products/quantize.cu"  // a path that C++ programs include
