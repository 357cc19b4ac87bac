#include "checkpoint/json.h"

#include "support/errors.h"

namespace halfweight {
namespace {

using test::error_of;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

JsonObject parse(std::string_view json) { return JsonObject::parse(json, "some.json"); }

TEST(JsonTest, ReadsTypedMembers) {
  const JsonObject json = parse(R"({"n": 4096.0, "list": [1, 2], "one": 7, "null": null, "inner": {"x": 0.5}})");
  EXPECT_EQ(json.integer("n", 1, 5000), 4096);
  EXPECT_EQ(json.integer("null", 1, 5000, 3), 3);
  EXPECT_THAT(json.get<std::vector<std::int64_t>>("list"), ElementsAre(1, 2));
  EXPECT_THAT(json.get<std::vector<std::int64_t>>("one"), ElementsAre(7));
  EXPECT_EQ(json.object("inner").positive("x"), 0.5);
  EXPECT_TRUE(json.contains("null"));
  EXPECT_FALSE(json.is_set("null"));
  EXPECT_TRUE(json.object("absent").keys().empty());
}

TEST(JsonTest, ReadsFilesSavedOnWindows) {
  EXPECT_EQ(parse("\xEF\xBB\xBF{\r\n\"a\": 1\r\n}\r\n").integer("a", 0, 9), 1);
}

TEST(JsonTest, NamesFileKeyAndValue) {
  const JsonObject json = parse(R"({"inner": {"size": "two\nlines", "huge": 1e30, "half": 1.5}})").object("inner");
  EXPECT_THAT(error_of([&] { return json.integer("size", 1, 9); }),
              AllOf(HasSubstr("some.json"), HasSubstr("inner.size"), HasSubstr(R"(two\nlines)")));
  EXPECT_THAT(error_of([&] { return json.integer("huge", 1, 9); }), HasSubstr("below 2^53"));
  EXPECT_THAT(error_of([&] { return json.integer("half", 1, 9); }), HasSubstr("a whole number"));
  EXPECT_THAT(error_of([&] { return json.integer("gone", 1, 9); }), HasSubstr("is missing"));
}

TEST(JsonTest, RefusesWhatIsNotAnObjectWithinTheLimits) {
  EXPECT_THAT(error_of([] { parse(""); }), HasSubstr("not valid"));
  EXPECT_THAT(error_of([] { parse(R"({"a": 1,})"); }), HasSubstr("at byte 9"));
  EXPECT_THAT(error_of([] { parse(R"({"a": 1e999})"); }), HasSubstr("too large"));
  EXPECT_THAT(error_of([] { parse("[]"); }), HasSubstr("does not hold a JSON object"));
  EXPECT_THAT(error_of([] { parse("{\"a\":" + std::string(100000, '[') + std::string(100000, ']') + "}"); }),
              HasSubstr("nests deeper"));
  EXPECT_THAT(error_of([] { parse(std::string(kMaxJsonBytes + 1, ' ')); }), HasSubstr("larger than the limit"));
}

}  // namespace
}  // namespace halfweight
