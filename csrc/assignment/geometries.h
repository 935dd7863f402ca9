// Squared geodesic distances between points, one pair in each SIMD lane: exact in double, and from below in
// float.
//
// A geometry converts a point to `width` coordinates, and returns false if it may be off the manifold. It
// folds the coordinates of two points with `accumulate`, and maps the result to their squared distance with
// `finish`. In float, that exceeds the exact value by at most `relative_error`, beside the sum's rounding.
#pragma once

#include "vectors.h"

namespace ISA::assignment {

// These polynomials interpolate acos(1 - u)^2 / u at Chebyshev nodes in [0, 1]. Their relative errors are
// 1.8e-5 and 6e-13.
constexpr float kFloatAngleCoefficients[] = {0.03266842f, 0.004044617f, 0.09854731f, 0.3320716f, 2.0000255f};
constexpr double kDoubleAngleCoefficients[] = {
    0.0002176745661667415, -0.001050689523773534,  0.0024835932667234104, -0.003376130114442534,
    0.003233844478797566,  -0.0016840400042253472, 0.001458490192795075,  0.0012745225187832227,
    0.0038972954447831897, 0.010152427825320212,   0.02857190802454896,   0.08888886997066703,
    0.3333333336255437,    1.999999999999258};
constexpr double kFloatAngleError = 2e-5;

template <class T, size_t kCount>
INLINE Vec<T> evaluate_polynomial(const T (&coefficients)[kCount], Vec<T> u, T scale) {
    Vec<T> total = broadcast(scale * coefficients[0]);
#pragma GCC unroll 16
    for (size_t k = 1; k < kCount; ++k) total = multiply_add(total, u, broadcast(scale * coefficients[k]));
    return total;
}

// scale * acos(1 - u)^2 for u in [0, 1].
INLINE F32 compute_squared_angle(F32 u, float scale) {
    return u * evaluate_polynomial(kFloatAngleCoefficients, u, scale);
}
INLINE Doubles compute_squared_angle(Doubles u, double scale) {
    return u * evaluate_polynomial(kDoubleAngleCoefficients, u, scale);
}

inline double normalize(double* point, int width) {
    double squared_norm = 0;
    for (int k = 0; k < width; ++k) squared_norm += point[k] * point[k];
    const double scale = 1 / std::sqrt(squared_norm);
    for (int k = 0; k < width; ++k) point[k] *= scale;
    return squared_norm;
}

template <class Input>
bool convert_unit_vector(const Input* point, int width, double* unit) {
    std::copy_n(point, width, unit);
    return std::abs(normalize(unit, width) - 1) < 0.03;
}

// The largest rounding error of the inner product of two unit vectors in float. It is 0 in double.
template <class V>
INLINE V get_cosine_error(int width) {
    return V{} + (std::is_same_v<V, F32> ? (width + 4) * 0.51f * kMachineEpsilon<float> : 0);
}

struct EuclideanGeometry {
    static constexpr double relative_error = 0;
    int width;

    INLINE F32 accumulate(F32 x, F32 y, F32 total) const { return multiply_add(x - y, x - y, total); }
    INLINE F32 finish(F32 total) const { return total; }
};

struct TorusGeometry {
    static constexpr double relative_error = 0;
    static constexpr int width = 1;
    double period;

    template <class Input>
    bool convert(const Input* point, double* angle) const {
        *angle = *point - period * std::nearbyint(*point / period);
        return std::abs(*angle) < 0.501 * period;
    }
    template <class V>
    INLINE V accumulate(V x, V y, V) const {
        return abs(x - y);
    }
    INLINE F32 finish(F32 gap) const {
        gap = minimum(float(period) - gap, gap) - float(2 * kMachineEpsilon<float> * period);
        return gap * abs(gap);
    }
    INLINE Doubles finish(Doubles gap) const {
        return minimum(period - gap, gap) * minimum(period - gap, gap);
    }
};

struct SphereGeometry {
    static constexpr double relative_error = kFloatAngleError;
    int width;

    template <class Input>
    bool convert(const Input* point, double* unit) const {
        return convert_unit_vector(point, width, unit);
    }
    template <class V>
    INLINE V accumulate(V x, V y, V cosine) const {
        return multiply_add(x, y, cosine);
    }
    template <class V>
    INLINE V finish(V cosine) const {
        cosine += get_cosine_error<V>(width);
        V acute = compute_squared_angle(maximum(V{}, 1 - abs(cosine)), 1);
        V obtuse = std::decay_t<decltype(cosine[0])>(M_PI) - sqrt(acute);
        return cosine < 0 ? obtuse * obtuse : acute;
    }
};

struct RotationGeometry {
    static constexpr double relative_error = kFloatAngleError;
    static constexpr int width = 4;
    bool is_matrix;

    // For a rotation matrix, `outer` is 4 q q^T. One power iteration from its largest column gives the
    // quaternion of the nearest rotation, to second order in the matrix's rounding error.
    template <class Input>
    bool convert(const Input* point, double* quaternion) const {
        if (!is_matrix) return convert_unit_vector(point, 4, quaternion);
        double m[9], squared_norm = 0;
        for (int k = 0; k < 9; ++k) m[k] = point[k], squared_norm += m[k] * m[k];
        const double outer[4][4] = {{1 + m[0] + m[4] + m[8], m[7] - m[5], m[2] - m[6], m[3] - m[1]},
                                    {m[7] - m[5], 1 + m[0] - m[4] - m[8], m[1] + m[3], m[2] + m[6]},
                                    {m[2] - m[6], m[1] + m[3], 1 - m[0] + m[4] - m[8], m[5] + m[7]},
                                    {m[3] - m[1], m[2] + m[6], m[5] + m[7], 1 - m[0] - m[4] + m[8]}};
        const int first = outer[1][1] > outer[0][0], second = 2 + (outer[3][3] > outer[2][2]);
        const double* column =
            outer[first + (second - first) * (outer[second][second] > outer[first][first])];
        double product[4] = {}, column_product = 0, column_norm = 0;
        for (int k = 0; k < 4; ++k)
            for (int l = 0; l < 4; ++l) product[l] += outer[k][l] * column[k];
        for (int k = 0; k < 4; ++k)
            column_product += product[k] * column[k], column_norm += column[k] * column[k];
        normalize(product, 4);
        std::copy_n(product, 4, quaternion);
        // This is the squared distance from the matrix to the rotation of `column`.
        return squared_norm + 5 - 2 * column_product / column_norm < 1e-4;
    }
    template <class V>
    INLINE V accumulate(V x, V y, V cosine) const {
        return multiply_add(x, y, cosine);
    }
    template <class V>
    INLINE V finish(V cosine) const {
        return compute_squared_angle((1 - get_cosine_error<V>(4)) - abs(cosine), 4);
    }
};

}  // namespace ISA::assignment
