// Point clouds with few distinct points are all ties for an auction, but reduce to a small transport problem.
#pragma once

#include <unordered_map>

#include "point_cloud.h"

namespace ISA::assignment {

using DuplicateGroups = std::vector<std::vector<int>>;

// Returns the indices of each distinct point, or nothing if there are more than max_distinct of them.
template <class Input>
DuplicateGroups group_duplicates(const PointCloud<Input>& cloud, size_t max_distinct) {
    DuplicateGroups groups;
    std::unordered_multimap<double, int> by_norm;
    for (int i = 0; i < cloud.size; ++i) {
        auto [first, end] = by_norm.equal_range(cloud.norm[i]);
        auto match = std::find_if(first, end, [&](auto entry) {
            return std::equal(cloud.point(i), cloud.point(i + 1), cloud.point(groups[entry.second][0]));
        });
        if (match != end) {
            groups[match->second].push_back(i);
            continue;
        }
        // Most point clouds have no duplicate among their first 64 points, and exit here.
        if (groups.size() == max_distinct || (i == 64 && groups.size() == 64)) return {};
        by_norm.emplace(cloud.norm[i], groups.size());
        groups.push_back({i});
    }
    return groups;
}

// Returns the minimum-cost flow[column][row] from the rows' supply to the columns' demand, by successive
// shortest paths.
inline std::vector<std::vector<int>> solve_transport(const std::vector<std::vector<double>>& cost,
                                                     std::vector<int> supply, std::vector<int> demand) {
    const int rows = supply.size(), columns = demand.size();
    std::vector<std::vector<int>> flow(columns, std::vector<int>(rows));
    std::vector<double> price(columns, -kInfinity<double>), distance(columns), final_distance(columns);
    std::vector<int> predecessor_row(columns), predecessor_column(rows);
    for (auto& row : cost)
        for (int j = 0; j < columns; ++j) price[j] = std::max(price[j], -row[j]);

    for (int root = 0; root < rows; ++root)
        while (supply[root] > 0) {
            std::fill(distance.begin(), distance.end(), kInfinity<double>);
            std::fill(final_distance.begin(), final_distance.end(), kInfinity<double>);
            std::fill(predecessor_column.begin(), predecessor_column.end(), -1);
            auto expand = [&](int i, double offset) {
                for (int j = 0; j < columns; ++j) {
                    double candidate = cost[i][j] + price[j] + offset;
                    if (candidate < distance[j] && final_distance[j] == kInfinity<double>)
                        distance[j] = candidate, predecessor_row[j] = i;
                }
            };
            expand(root, 0);
            int sink;
            while (demand[sink = std::min_element(distance.begin(), distance.end()) - distance.begin()] ==
                   0) {
                final_distance[sink] = std::exchange(distance[sink], kInfinity<double>);
                for (int i = 0; i < rows; ++i)
                    if (flow[sink][i] > 0 && i != root && predecessor_column[i] < 0) {
                        predecessor_column[i] = sink;
                        expand(i, final_distance[sink] - (cost[i][sink] + price[sink]));
                    }
            }
            for (int j = 0; j < columns; ++j) price[j] += std::max(distance[sink] - final_distance[j], 0.0);

            int amount = std::min(supply[root], demand[sink]);
            for (int i = predecessor_row[sink]; i != root; i = predecessor_row[predecessor_column[i]])
                amount = std::min(amount, flow[predecessor_column[i]][i]);
            for (int j = sink; j >= 0;) {
                int i = predecessor_row[j];
                flow[j][i] += amount;
                if ((j = predecessor_column[i]) >= 0) flow[j][i] -= amount;
            }
            supply[root] -= amount;
            demand[sink] -= amount;
        }
    return flow;
}

// Returns the optimal column of each row, or nothing unless both point clouds have few distinct points.
template <class Input>
std::vector<int> pair_duplicates(const PointCloud<Input>& rows, const PointCloud<Input>& columns) {
    size_t max_distinct = std::min(rows.size * 0.8, 14 * std::sqrt(rows.size));
    DuplicateGroups targets = group_duplicates(rows, max_distinct);
    if (targets.empty()) return {};
    DuplicateGroups sources = group_duplicates(columns, max_distinct - targets.size());
    if (sources.empty()) return {};
    // An outlier's costs would absorb the others in the path lengths.
    for (auto* cloud : {&rows, &columns})
        for (double norm : cloud->norm)
            if (norm > 0 && norm < 1e-4 * cloud->max_norm) return {};

    std::vector<std::vector<double>> cost(targets.size());
    std::vector<int> supply, demand, column_of(rows.size);
    for (auto& groups : sources) demand.push_back(groups.size());
    for (size_t i = 0; i < targets.size(); ++i) {
        supply.push_back(targets[i].size());
        for (auto& groups : sources)
            cost[i].push_back(-dot(rows.point(targets[i][0]), columns.point(groups[0]), rows.dimension));
    }
    auto flow = solve_transport(cost, supply, demand);
    for (size_t j = 0; j < sources.size(); ++j)
        for (size_t i = 0; i < targets.size(); ++i)
            for (int k = 0; k < flow[j][i]; ++k) column_of[targets[i][--supply[i]]] = sources[j][--demand[j]];
    return column_of;
}

}  // namespace ISA::assignment
