// Lets the compiler hold a kernel's parameters to their declarations, which CUDA does not check at
// a launch. The assertions follow the user's macros, so the names that they use start with ga_.

// NumPy's letter for a type. Vectors, structs and void have none.
template <char letter, int bytes> struct ga_kind {
  static constexpr int kind = letter, size = bytes;
};
template <class T> struct ga_number : ga_kind<0, 0> {};
#define GA_NUMBER(T, letter) template <> struct ga_number<T> : ga_kind<letter, sizeof(T)> {};
GA_NUMBER(bool, 'u')
GA_NUMBER(char, 'i')
GA_NUMBER(signed char, 'i')
GA_NUMBER(short, 'i')
GA_NUMBER(int, 'i')
GA_NUMBER(long, 'i')
GA_NUMBER(long long, 'i')
GA_NUMBER(unsigned char, 'u')
GA_NUMBER(unsigned short, 'u')
GA_NUMBER(unsigned, 'u')
GA_NUMBER(unsigned long, 'u')
GA_NUMBER(unsigned long long, 'u')
GA_NUMBER(float, 'f')
GA_NUMBER(double, 'f')
#undef GA_NUMBER
template <class T> struct ga_number<const T> : ga_number<T> {};
template <class T> struct ga_number<volatile T> : ga_number<T> {};
template <class T> struct ga_number<const volatile T> : ga_number<T> {};

template <class T> struct ga_const { static constexpr bool value = false; };
template <class T> struct ga_const<const T> { static constexpr bool value = true; };

template <class T> __device__ constexpr bool ga_made_of(char kind, int size) {
  return !ga_number<T>::kind || (ga_number<T>::kind == kind && ga_number<T>::size == size);
}

template <class T> struct ga_parameter {
  __device__ static constexpr bool ga_array(char, int, bool) { return false; }
  __device__ static constexpr bool ga_scalar(char kind, int size, int bytes) {
    return sizeof(T) == bytes && ga_made_of<T>(kind, size);
  }
};
template <class T> struct ga_parameter<T*> {
  __device__ static constexpr bool ga_array(char kind, int size, bool writes) {
    return ga_const<T>::value != writes && ga_made_of<T>(kind, size);
  }
  __device__ static constexpr bool ga_scalar(char, int, int) { return false; }
};
template <class T> struct ga_parameter<T* __restrict__> : ga_parameter<T*> {};

// Past the last parameter anything passes, so that a wrong count is the only complaint.
template <int n, class... All> struct ga_nth {
  __device__ static constexpr bool ga_array(char, int, bool) { return true; }
  __device__ static constexpr bool ga_scalar(char, int, int) { return true; }
};
template <int n, class First, class... Rest>
struct ga_nth<n, First, Rest...> : ga_nth<n - 1, Rest...> {};
template <class First, class... Rest> struct ga_nth<0, First, Rest...> : ga_parameter<First> {};

template <class... All> struct ga_parameters {
  static constexpr int ga_count = sizeof...(All);
  template <int n> using ga_at = ga_nth<n, All...>;
};
template <class... All> __device__ ga_parameters<All...> ga_parameters_of(void (*)(All...));
