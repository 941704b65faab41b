// What ends a job or an operation. Python raises each as the class of psrt.errors that it names.
#pragma once

#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace psrt {

// One rank's version of a tensor.
struct Submission {
  int rank;
  std::string identity;
  int64_t step;
};

struct Error : std::runtime_error {
  Error(std::string kind, const std::string& text) : std::runtime_error(text), kind(std::move(kind)) {}

  std::string kind;
  std::vector<Submission> disagreement;  // if there is one, Python words the text
};

inline Error protocol_error(const std::string& text) { return {"ProtocolError", text}; }

inline Error mismatch(Submission one, Submission other) {
  Error error("TensorMismatchError", "ranks disagree about a tensor");
  error.disagreement = {std::move(one), std::move(other)};
  return error;
}

// A name for a message, which stays on one line whatever the name holds.
inline std::string in_quotes(std::string_view name) {
  std::string text = "'";
  for (const char character : name) {
    char escaped[8];
    const bool plain = uint8_t(character) >= ' ' && character != 0x7f;
    std::snprintf(escaped, sizeof escaped, plain ? "%c" : "\\x%02x", character);
    text += escaped;
  }
  return text + "'";
}

}  // namespace psrt
