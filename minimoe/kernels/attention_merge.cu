#include "attention/merge.cu"  // a path that C++ programs include
