#include "layout/reorder.cu"  // a path that C++ programs include
