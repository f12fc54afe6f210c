#include "layout/copy.cu"  // a path that C++ programs include
