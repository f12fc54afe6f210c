#include "norms/norm.cu"  // a path that C++ programs include
