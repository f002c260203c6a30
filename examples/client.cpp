// Streams an answer from the daemon, and cancels it on Ctrl-C. Closing the connection is what cancels.
//
//   sudo apt install libcurl4-openssl-dev nlohmann-json3-dev
//   g++ -std=c++17 client.cpp -lcurl -o client
//   ./client "Why is the sky blue?" [URL]
#include <curl/curl.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

using nlohmann::json;

static volatile std::sig_atomic_t cancelled = 0;

struct Stream {
  std::string unread;  // the start of an event, or the whole body of a refusal
  std::string error;
  bool done = false;
};

static void take(Stream& stream, const std::string& data) {
  const json object = json::parse(data, nullptr, false);
  if (data == "[DONE]") {
    stream.done = true;
  } else if (object.contains("error")) {
    stream.error = object["error"].value("message", "");
  } else if (object.contains("choices")) {
    std::cout << object["choices"][0]["delta"].value("content", "") << std::flush;
  }
}

static size_t on_bytes(char* bytes, size_t, size_t count, void* state) {
  const std::string prefix = "data: ";
  Stream& stream = *static_cast<Stream*>(state);
  stream.unread.append(bytes, count);
  for (size_t end; (end = stream.unread.find("\n\n")) != std::string::npos; stream.unread.erase(0, end + 2)) {
    if (stream.unread.rfind(prefix, 0) == 0) take(stream, stream.unread.substr(prefix.size(), end - prefix.size()));
  }
  return count;
}

// libcurl calls this while it waits too, so a request that has no token yet can be cancelled.
static int on_progress(void*, curl_off_t, curl_off_t, curl_off_t, curl_off_t) { return cancelled; }

int main(int count, char** words) {
  if (count < 2) {
    std::cerr << "Usage: client PROMPT [URL]\n";
    return 2;
  }
  std::signal(SIGINT, [](int) { cancelled = 1; });
  const std::string url = std::string(count > 2 ? words[2] : "http://127.0.0.1:8000") + "/v1/chat/completions";
  const json message = {{"role", "user"}, {"content", words[1]}};
  const std::string body = json{{"messages", json::array({message})}, {"stream", true}}.dump();
  curl_slist* headers = curl_slist_append(nullptr, "Content-Type: application/json");
  if (const char* key = std::getenv("DSA_EDGE_API_KEY")) {
    headers = curl_slist_append(headers, (std::string("Authorization: Bearer ") + key).c_str());
  }

  Stream stream;
  CURL* curl = curl_easy_init();
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &stream);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_cleanup(curl);
  curl_slist_free_all(headers);

  std::cout << "\n";
  if (cancelled) return 130;
  take(stream, stream.unread);
  if (stream.done && stream.error.empty()) return 0;
  std::cerr << (stream.error.empty() ? curl_easy_strerror(code) : stream.error) << "\n";
  return 1;
}
