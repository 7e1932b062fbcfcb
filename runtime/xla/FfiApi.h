//===- FfiApi.h - The part of XLA's foreign function interface in use -----===//
//
// Declared here so that building needs no JAX. test_declarations.py compares it
// with jaxlib's header. The arguments of XLA's functions are whole, as XLA
// checks their sizes; what XLA passes to us may have more fields at its end.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_XLA_FFIAPI_H
#define MESHATTN_RUNTIME_XLA_FFIAPI_H

#include <cstddef>
#include <cstdint>

namespace meshattn::xla {

inline constexpr int kApiMajor = 0, kApiMinor = 3;

enum class ExtensionType : int32_t { Metadata = 1 };
enum class Stage : int32_t { Instantiate = 0, Initialize = 2, Execute = 3 };
enum class AttrType : int32_t { Array = 1, String = 4 };
enum class Code : int32_t {
  Ok = 0,
  InvalidArgument = 3,
  ResourceExhausted = 8,
  Unimplemented = 12,
  Internal = 13,
  Unavailable = 14,
};
enum class DataType : int32_t {
  Pred = 1,
  S8 = 2,
  S32 = 4,
  S64 = 5,
  U8 = 6,
  F16 = 10,
  F32 = 11,
  F64 = 12,
  BF16 = 16,
  F8E4M3FN = 20,
};

struct Error;
struct Context;

struct Extension {
  size_t size;
  ExtensionType type;
  Extension *next;
};

/// Starts most structs.
struct Header {
  size_t size;
  Extension *extension = nullptr;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata *metadata;
};

struct Span {
  const char *data;
  size_t size;
};

struct Array {
  DataType type;
  size_t size;
  void *data;
};

struct Buffer {
  Header header;
  DataType type;
  void *data;
  int64_t rank;
  int64_t *shape;
};

/// Operands or results.
struct Buffers {
  Header header;
  int64_t count;
  int32_t *kinds;
  Buffer **items;
};

struct Attributes {
  Header header;
  int64_t count;
  AttrType *types;
  Span **names;
  void **values;
};

struct ErrorArgs {
  Header header;
  const char *message;
  Code code;
};

struct MessageArgs {
  Header header;
  Error *error;
  const char *message;
  /// Version 0.4 writes this too.
  Code code;
};

struct DestroyArgs {
  Header header;
  Error *error;
};

struct StreamArgs {
  Header header;
  Context *context;
  void *stream;
};

struct OrdinalArgs {
  Header header;
  Context *context;
  int32_t ordinal;
};

struct TypeInfo {
  Header header;
  void (*destroy)(void *);
};

struct TypeArgs {
  Header header;
  Span name;
  int64_t *type;
  const TypeInfo *info;
};

struct StateArgs {
  Header header;
  Context *context;
  Stage stage;
  int64_t *type;
  void *state;
};

struct Api {
  Header header;
  Version version;
  const void *internal;
  Error *(*createError)(ErrorArgs *);
  void (*getMessage)(MessageArgs *);
  void (*destroyError)(DestroyArgs *);
  void *registerHandler;
  Error *(*getStream)(StreamArgs *);
  Error *(*registerType)(TypeArgs *);
  void *getContext;
  Error *(*setState)(StateArgs *);
  Error *(*getState)(StateArgs *);
  void *unused[8];
  Error *(*getOrdinal)(OrdinalArgs *);
};

struct CallFrame {
  Header header;
  const Api *api;
  Context *context;
  Stage stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

using Handler = Error *(CallFrame *);

} // namespace meshattn::xla

#endif // MESHATTN_RUNTIME_XLA_FFIAPI_H
