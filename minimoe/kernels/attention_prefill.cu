#include "attention/prefill.cu"  // a path that C++ programs include
