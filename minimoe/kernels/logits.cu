#include "sampling/logits.cu"  // a path that C++ programs include
