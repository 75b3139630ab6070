#ifndef RDMAREG_DAEMON_CTL_TABLE_H_
#define RDMAREG_DAEMON_CTL_TABLE_H_

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace rdmareg::ctl {

// Aligned columns for a terminal. Cells are made printable, and an empty one shows as "-".
class Table {
 public:
  // A heading that starts with '>' is that of a right-aligned column. If all headings are empty,
  // there is no line of them.
  explicit Table(const std::vector<std::string>& headings);

  // Takes text and numbers, one for each column.
  template <typename... Cells>
  void Add(const Cells&... cells) {
    AddRow({absl::StrCat(cells)...});
  }
  void AddRow(std::vector<std::string> cells);

  std::string ToString() const;

 private:
  struct Column {
    bool right = false;
    size_t width = 0;
  };

  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_TABLE_H_
