#include "attention/decode.cu"  // a path that C++ programs include
