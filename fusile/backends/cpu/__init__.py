"""The CPU back end: vector code, LLVM, and the native runtime."""
