#include "attention/plan.cu"  // a path that C++ programs include
