halfweight_test(format SOURCES format_test.cpp USES format)
