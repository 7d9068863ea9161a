// For tests of what happens once in a process.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <string>

namespace lkv::test {

// Runs `body` in a process that starts with these variables set. Its failed expectations fail the test.
template <class Body>
void in_new_process(const std::map<std::string, std::string>& variables, const Body& body) {
  std::map<std::string, std::string> before;
  for (const auto& [name, value] : variables) {
    if (const char* old = std::getenv(name.c_str())) before[name] = old;
    setenv(name.c_str(), value.c_str(), 1);
  }
  const auto run = [&] {
    body();
    const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
    std::exit(result.Failed() ? 1 : 0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // which runs the program anew
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  for (const auto& [name, value] : before) setenv(name.c_str(), value.c_str(), 1);
}

// What `action` throws, or nothing.
template <class Action>
std::string failure_of(const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

}  // namespace lkv::test
