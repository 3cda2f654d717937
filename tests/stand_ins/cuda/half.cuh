using Half = unsigned short;

inline Half to_half(float value) { return __builtin_bit_cast(Half, (_Float16)value); }
