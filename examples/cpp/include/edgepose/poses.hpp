// The results of an end-to-end model. This header needs only the standard library.
#pragma once

#include <cstddef>
#include <iomanip>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace edgepose {

// Coordinates are in the frame's pixels, and pixel centres are whole numbers.
struct Keypoint {
  float x;
  float y;
  float score;  // 0 if the keypoint was not found; x and y are then an estimate
};

struct Box {
  float x1;
  float y1;
  float x2;
  float y2;
};

struct Person {
  float score;
  Box box;
  std::vector<Keypoint> keypoints;  // in the order of the model's skeleton
  std::optional<int> class_id;      // set only by a model with several classes
};

struct OutputShape {
  std::size_t max_people;      // N
  std::size_t keypoint_count;  // K
};

// Host pointers to the output tensors of one frame.
struct OutputTensors {
  const float* keypoints = nullptr;        // (N, K, 2)
  const float* keypoint_scores = nullptr;  // (N, K)
  const float* scores = nullptr;           // (N)
  const float* boxes = nullptr;            // (N, 4)
  const float* classes = nullptr;          // (N), or null if the model has one class

  // Assigns `data` to the member that is called `name`. Other names are ignored.
  void set_tensor(const std::string& name, const float* data) {
    if (name == "keypoints") keypoints = data;
    if (name == "keypoint_scores") keypoint_scores = data;
    if (name == "scores") scores = data;
    if (name == "boxes") boxes = data;
    if (name == "classes") classes = data;
  }
};

// Copies the people out of `tensors`, in descending score. The model has already applied its threshold and NMS.
inline std::vector<Person> read_people(const OutputTensors& tensors, const OutputShape& shape) {
  std::vector<Person> people;
  for (std::size_t row = 0; row < shape.max_people && tensors.scores[row] > 0; ++row) {
    Person& person = people.emplace_back();
    const float* box = tensors.boxes + 4 * row;
    person.score = tensors.scores[row];
    person.box = {box[0], box[1], box[2], box[3]};
    if (tensors.classes) person.class_id = static_cast<int>(tensors.classes[row]);
    person.keypoints.reserve(shape.keypoint_count);
    for (std::size_t index = row * shape.keypoint_count; index < (row + 1) * shape.keypoint_count; ++index) {
      const float* point = tensors.keypoints + 2 * index;
      person.keypoints.push_back({point[0], point[1], tensors.keypoint_scores[index]});
    }
  }
  return people;
}

// Formats `people` as one line of JSON that Python's `Poses.from_json` reads. `time_seconds` is the frame's timestamp.
inline std::string format_json(const std::vector<Person>& people, std::optional<double> time_seconds = std::nullopt) {
  std::ostringstream json;
  json.imbue(std::locale::classic());  // the application's locale may use a decimal comma
  json << std::fixed << std::setprecision(4) << '{';
  if (time_seconds) json << "\"time\": " << *time_seconds << ", ";
  const auto write_array = [&json](const auto& items, const auto& write_item) {
    const char* separator = "";
    json << '[';
    for (const auto& item : items) {
      json << separator;
      write_item(item);
      separator = ", ";
    }
    json << ']';
  };
  json << "\"people\": ";
  write_array(people, [&](const Person& person) {
    const Box& box = person.box;
    json << '{';
    if (person.class_id) json << "\"class\": " << *person.class_id << ", ";
    json << "\"score\": " << person.score << std::setprecision(2);
    json << ", \"box\": [" << box.x1 << ", " << box.y1 << ", " << box.x2 << ", " << box.y2 << "], \"keypoints\": ";
    write_array(person.keypoints, [&](const Keypoint& point) { json << '[' << point.x << ", " << point.y << ']'; });
    json << ", \"keypoint_scores\": " << std::setprecision(4);
    write_array(person.keypoints, [&](const Keypoint& point) { json << point.score; });
    json << '}';
  });
  json << '}';
  return json.str();
}

}  // namespace edgepose
