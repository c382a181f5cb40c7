// Stands in for the model server: TensorFlow's C++ SavedModel loader in a program that is linked
// with -rdynamic and loads no op library.
//
//   loader INPUT OUTPUT TEXT,TEXT... VERSION_FOLDER...
//
// Clients keep sending requests while each version is loaded and the one before it is unloaded.
// It prints each version's answer, and fails if any request gets another.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "tensorflow/c/c_api.h"

namespace {

using Floats = std::vector<float>;

void require(bool condition, const char* problem) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", problem);
  std::_Exit(1);
}

struct Status {
  ~Status() {
    require(TF_GetCode(handle) == TF_OK, TF_Message(handle));
    TF_DeleteStatus(handle);
  }
  operator TF_Status*() const { return handle; }
  TF_Status* handle = TF_NewStatus();
};

TF_Tensor* texts_of(const char* joined) {
  std::vector<std::string> texts;
  std::istringstream stream(joined);
  for (std::string text; std::getline(stream, text, ',');) texts.push_back(text);
  const int64_t count = texts.size();
  TF_Tensor* tensor = TF_AllocateTensor(TF_STRING, &count, 1, count * sizeof(TF_TString));
  auto* element = static_cast<TF_TString*>(TF_TensorData(tensor));
  for (const std::string& text : texts) {
    TF_TString_Init(element);
    TF_TString_Copy(element++, text.data(), text.size());
  }
  return tensor;
}

class Version {
 public:
  Version(char** arguments, const char* folder) : request_(texts_of(arguments[3])) {
    const char* tag = "serve";
    session_ = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), nullptr, folder, &tag, 1,
                                            graph_, nullptr, Status());
    input_ = port(arguments[1]);
    output_ = port(arguments[2]);
    first_answer = answer();
  }
  ~Version() {
    TF_DeleteSession(session_, Status());
    TF_DeleteGraph(graph_);
  }

  Floats answer() const {
    TF_Tensor* tensor = nullptr;
    TF_SessionRun(session_, nullptr, &input_, &request_, 1, &output_, &tensor, 1, nullptr, 0,
                  nullptr, Status());
    const float* first = static_cast<float*>(TF_TensorData(tensor));
    Floats values(first, first + TF_TensorElementCount(tensor));
    TF_DeleteTensor(tensor);
    return values;
  }

  Floats first_answer;
  mutable std::atomic<int> served{0};

 private:
  TF_Output port(const std::string& name) const {
    const size_t colon = name.find(':');
    return {TF_GraphOperationByName(graph_, name.substr(0, colon).c_str()),
            std::stoi(name.substr(colon + 1))};
  }

  TF_Graph* graph_ = TF_NewGraph();
  TF_Tensor* request_;
  TF_Session* session_;
  TF_Output input_, output_;
};

// In a server that has TensorFlow linked in statically, an op registered by now came too early.
const bool kRegisteredEarly = TF_GetRegisteredKernelsForOp("OpweldSoftmax", Status())->length > 0;

}  // namespace

int main(int count, char** arguments) {
  require(!std::getenv("LD_PRELOAD") || !kRegisteredEarly, "ops were registered before `main`");
  std::shared_ptr<const Version> current;
  std::atomic<bool> done{false};
  const auto client = [&] {
    while (!done) {
      const auto version = std::atomic_load(&current);
      require(version->answer() == version->first_answer, "a concurrent answer differs");
      ++version->served;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  };
  std::vector<std::thread> clients;
  for (int i = 4; i < count; ++i) {
    const std::shared_ptr<const Version> version(new Version(arguments, arguments[i]));
    std::atomic_store(&current, version);
    while (clients.size() < 4) clients.emplace_back(client);
    while (version->served < 200) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    for (float value : version->first_answer) std::printf("%.9g ", value);
    std::puts("");
  }
  done = true;
  for (std::thread& thread : clients) thread.join();
}
