//===- Command.c - The start of a command that uses MLIR ------------------===//
//
// The wheel's MLIR is hidden inside the compiler's library, so there the rest
// of each command is in that library too.
//
//===----------------------------------------------------------------------===//

int MESHATTN_COMMAND(int argc, char **argv);

int main(int argc, char **argv) { return MESHATTN_COMMAND(argc, argv); }
