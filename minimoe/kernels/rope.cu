#include "attention/rope.cu"  // a path that C++ programs include
