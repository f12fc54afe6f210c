#include "products/grouped.cu"  // a path that C++ programs include
