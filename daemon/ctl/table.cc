#include "daemon/ctl/table.h"

#include <algorithm>
#include <clocale>
#include <cstdlib>
#include <cwchar>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/printable.h"

namespace rdmareg::ctl {
namespace {

// In a terminal's cells, of which a Chinese character takes two and an accent none.
size_t WidthOf(const std::string& text) {
  if (std::all_of(text.begin(), text.end(), absl::ascii_isascii)) return text.size();

  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = uselocale(kUtf8);
  std::wstring wide(text.size() + 1, L'\0');
  std::mbstowcs(wide.data(), text.c_str(), text.size());
  const int width = wcswidth(wide.data(), wide.size());
  uselocale(before);
  return width > 0 ? width : text.size();
}

}  // namespace

Table::Table(const std::vector<std::string>& headings) {
  std::vector<std::string> row;
  bool titled = false;
  for (absl::string_view heading : headings) {
    columns_.push_back({.right = absl::ConsumePrefix(&heading, ">")});
    titled = titled || !heading.empty();
    row.emplace_back(heading);
  }
  if (titled) AddRow(std::move(row));
}

void Table::AddRow(std::vector<std::string> cells) {
  cells.resize(columns_.size());
  for (size_t i = 0; i < cells.size(); ++i) {
    cells[i] = cells[i].empty() ? "-" : Printable(cells[i]);
    columns_[i].width = std::max(columns_[i].width, WidthOf(cells[i]));
  }
  rows_.push_back(std::move(cells));
}

std::string Table::ToString() const {
  std::string text;
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) {
      const bool last = i + 1 == row.size();
      const size_t padding = columns_[i].width - WidthOf(row[i]);
      if (columns_[i].right) text.append(padding, ' ');
      text += row[i];
      if (!columns_[i].right && !last) text.append(padding, ' ');
      text += last ? "\n" : "  ";
    }
  }
  return text;
}

}  // namespace rdmareg::ctl
