{
  global:
    rdmareg_*;
  local:
    *;
};
