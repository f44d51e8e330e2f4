// Reads a kernel's PTX into statements whose operands are numbered registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s64 = std::int64_t;

// Where a program's shared memory starts, so that a null address is outside it.
constexpr u32 kSharedBase = 1024;

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::vector<std::string> split(const std::string& text, const char* separators) {
  std::vector<std::string> words;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos;) {
    const size_t end = text.find_first_of(separators, at);
    words.push_back(text.substr(at, end - at));
    at = end;
  }
  return words;
}

// One value, a {vector} or an [address + offset].
struct Operand {
  std::vector<int> registers;
  s64 offset = 0;

  operator int() const { return registers[0]; }
};

struct Statement {
  std::string opcode;
  std::vector<std::string> parts;  // of the opcode, less any scope such as ::cta
  std::vector<Operand> operands;
  int guard = -1, target = -1, line = 0;
  bool negated = false;

  bool has(const char* part) const { return std::ranges::count(parts, part); }
  bool is(const char* prefix) const { return opcode.starts_with(prefix); }
};

// Numbers and parameters live in registers too, which nothing writes.
class Ptx {
 public:
  struct Parameter {
    int bytes, slot;
  };

  std::vector<Statement> statements;
  std::vector<Parameter> parameters;
  std::map<int, u64> constants;
  std::map<std::string, int> slots;

  explicit Ptx(const std::string& text) {
    std::istringstream lines(text);
    bool inside = false;
    for (std::string line; std::getline(lines, line);) {
      ++line_;
      line = line.substr(0, line.find("//"));
      const auto words = split(line, " \t,");
      if (words.empty()) continue;
      if (!inside && words[0] == ".param")
        parameters.push_back({std::stoi(words[1].substr(2)) / 8, slot(words.back())});
      if (words[0].starts_with(".section")) break;
      inside |= line == "{";
      if (inside && words[0] != ".loc")
        for (const std::string& statement : split(line, ";")) read(statement);
    }
    for (const auto& [index, label] : forward_) statements[index].target = labels_.at(label);
  }

 private:
  void read(std::string text) {
    text.erase(0, text.find_first_not_of(" \t{}"));
    auto words = split(text, " \t");
    if (words.empty() || words[0][0] == '.') return;
    if (words[0].back() == ':') {
      labels_[words[0].substr(0, words[0].size() - 1)] = statements.size();
      return;
    }
    Statement statement;
    statement.line = line_;
    auto word = words.begin();
    if ((*word)[0] == '@') {
      statement.negated = (*word)[1] == '!';
      statement.guard = slot(word++->substr(1 + statement.negated));
    }
    statement.opcode = *word++;
    for (const std::string& part : split(statement.opcode, "."))
      statement.parts.push_back(part.substr(0, part.find("::")));
    std::string rest;
    while (word != words.end()) rest += *word++;
    if (statement.parts[0] != "bra")
      statement.operands = operands(rest);
    else if (labels_.contains(rest))  // inline assembly uses one label many times
      statement.target = labels_[rest];
    else
      forward_[statements.size()] = rest;
    statements.push_back(statement);
  }

  std::vector<Operand> operands(const std::string& text) {
    std::vector<Operand> found;
    for (size_t at = 0, end; at < text.size(); at = end + 1) {
      const char* closers = text[at] == '[' ? "]" : text[at] == '{' ? "}" : ",";
      end = std::min(text.find(',', text.find_first_of(closers, at)), text.size());
      Operand& operand = found.emplace_back();
      for (const std::string& item : split(text.substr(at, end - at), "[]{},|")) {
        const auto terms = split(item, "+");
        const bool moved = terms.size() > 1 && text[at] == '[';
        operand.registers.push_back(slot(moved ? terms[0] : item));
        for (size_t i = 1; moved && i < terms.size(); ++i) operand.offset += std::stoll(terms[i]);
      }
    }
    return found;
  }

  int slot(const std::string& name) {
    const auto [entry, added] = slots.try_emplace(name, slots.size());
    if (added && name.starts_with("global_smem"))
      constants[entry->second] = kSharedBase + std::atoi(name.c_str() + 11);
    else if (added && name.starts_with("0f"))
      constants[entry->second] = std::stoull(name.substr(2), nullptr, 16);
    else if (added && (std::isdigit(name[0]) || name[0] == '-'))
      constants[entry->second] = std::stoull(name, nullptr, 0);
    return entry->second;
  }

  int line_ = 0;
  std::map<std::string, int> labels_;
  std::map<int, std::string> forward_;
};
