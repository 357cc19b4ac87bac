// Continues a prompt greedily, and prints each token id as it is drawn: generate MODEL_FOLDER TOKEN_ID...
#include <halfweight/engine.h>

#include <cstdlib>
#include <iostream>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace {

halfweight::Token parse_token(const char* word) {
  std::istringstream in(word);
  halfweight::Token token = 0;
  if (!(in >> token) || !in.eof()) throw halfweight::InvalidArgument(in.str() + " is not a token id; give integers");
  return token;
}

void generate(const char* folder, std::span<char*> words) {
  std::vector<halfweight::Token> prompt;
  for (const char* word : words) prompt.push_back(parse_token(word));

  halfweight::Engine engine(folder);
  for (const std::string& notice : engine.info().notices) std::cerr << notice << '\n';
  engine.add(prompt, {.max_tokens = 16, .temperature = 0});
  while (engine.busy()) {
    for (const halfweight::Output& output : engine.step()) {
      if (output.finish_reason == halfweight::FinishReason::kError) throw halfweight::Error(output.error);
      for (const halfweight::Token token : output.tokens) std::cout << token << ' ' << std::flush;
    }
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::span arguments(argv, argc);
  try {
    if (arguments.size() < 3) throw halfweight::InvalidArgument("give a model's folder, and then token ids");
    generate(arguments[1], arguments.subspan(2));
  } catch (const halfweight::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
