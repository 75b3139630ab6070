RDMAREG_1 {
  global:
    rdmareg_*;
  local:
    *;
};
