#include "products/grouped_few.cu"  // a path that C++ programs include
