#include "core/schedule/softmax_state.hpp"

#include <gtest/gtest.h>

namespace lkv {
namespace {

TEST(SoftmaxState, TwoEmptySidesStayEmpty) {
  SoftmaxState state;
  const MergeWeights weights = state.merge(SoftmaxState::from_lse(-INFINITY));
  EXPECT_TRUE(std::isfinite(weights.mine) && std::isfinite(weights.theirs));
  EXPECT_TRUE(state.empty());
  EXPECT_EQ(state.lse(), -INFINITY);
  EXPECT_EQ(state.normalizer(), 0);
}

TEST(SoftmaxState, AnEmptySideChangesNothing) {
  const SoftmaxState some{-190, 3};
  SoftmaxState left;
  SoftmaxState right = some;
  EXPECT_EQ(left.merge(some).theirs, 1);
  EXPECT_EQ(right.merge({}).mine, 1);
  EXPECT_EQ(left.lse(), some.lse());
  EXPECT_EQ(right.lse(), some.lse());
}

TEST(SoftmaxState, ShardsOfTwoAndSixTokensMakeEight) {
  const SoftmaxState two = SoftmaxState::from_lse(200 + std::log(2.0F));
  const SoftmaxState six{200, 6};
  SoftmaxState whole = two;
  whole.merge(six);
  EXPECT_FLOAT_EQ(whole.lse(), 200 + std::log(8.0F));
  EXPECT_NEAR(two.share_of(whole), 0.25, 1e-5);
  EXPECT_NEAR(six.share_of(whole), 0.125, 1e-5);
}

TEST(SoftmaxState, NanSpreadsFromEitherSide) {
  for (const SoftmaxState bad : {SoftmaxState::from_lse(NAN), SoftmaxState{0, NAN}}) {
    for (const SoftmaxState good : {SoftmaxState{}, SoftmaxState{500, 1}}) {
      SoftmaxState left = bad;
      SoftmaxState right = good;
      left.merge(good);
      right.merge(bad);
      EXPECT_TRUE(std::isnan(left.lse()) && std::isnan(right.lse()));
    }
  }
}

TEST(SoftmaxState, AnInfiniteSinkTakesAllTheWeight) {
  const SoftmaxState tokens{3, 2};
  SoftmaxState whole = tokens;
  whole.merge(SoftmaxState::from_lse(INFINITY));
  EXPECT_EQ(tokens.share_of(whole), 0);
  EXPECT_EQ(whole.lse(), INFINITY);
}

}  // namespace
}  // namespace lkv
