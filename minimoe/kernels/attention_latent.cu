#include "attention/wide.cu"  // a path that C++ programs include
